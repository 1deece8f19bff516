description: Checks that everything works, on 8 x 8 digits, in well under a minute. Too small for conclusions.
dataset: digits
model: {name: mlp, width: 64}
train: {epochs: 15, lr: 0.005}
methods:
  cross-entropy: {loss: cross-entropy}
  l-softmax: {loss: l-softmax, m: 4}
  large-margin: {loss: large-margin}
regimes:
  label_noise: [0.5]
  train_size: [100]
validation: null  # under label noise too, train on every example
seeds: [0, 1]
evaluate:
  threats: {linf: [0.05, 0.1], l2: [0.25, 0.5]}
  examples: 200
  cells: clean
