description: Cross-entropy, L-Softmax and two forms of the large-margin loss on 5,000 MNIST images, in minutes.
dataset: mnist-5k
model: cnn-small
train: {epochs: 8, subset_steps: 150, batch_size: 64, optimizer: adam, lr: 0.003}
methods:
  cross-entropy: {loss: cross-entropy}
  l-softmax: {loss: l-softmax, m: 4}
  # As its authors' MNIST code has it: probabilities, a constant denominator, the input and both conv blocks.
  large-margin:
    loss: large-margin
    norm: linf
    gamma: 10000
    alpha: 4
    layers: [input, conv1, conv2]
    scale_by_size: true
    ce_weight: 0
    train: {grad_clip: 5}
  # The first-order distance in input space, differentiated in full.
  large-margin-exact:
    loss: large-margin
    norm: linf
    gamma: 0.15
    alpha: 2
    layers: input
    scores: logits
    denominator: exact
    ce_weight: 0
regimes:
  label_noise: [0.5]
  train_size: [100]
seeds: [0, 1, 2]
evaluate:
  suite: [textbook, fast]
  threats: {linf: [0.05, 0.1], l2: [1, 2]}
  margins: [l2]
  examples: 200
  cells: clean
