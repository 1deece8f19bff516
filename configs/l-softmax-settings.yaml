description: L-Softmax's m and the decay on its head, against dropout, weight decay and the hinge loss, on MNIST.
dataset: mnist
model: {name: cnn-small, width: 8, features: 64}
train: {epochs: 2, subset_steps: 500, batch_size: 64, optimizer: adam, lr: 0.006, precision: float32}
validation: {examples: 2000, labels: clean}
tuning: {budget: 4, train_size: 10000}
methods:
  cross-entropy:
    tune: {train.lr: [0.002, 0.004, 0.008, 0.016]}
  weight-decay:
    loss: cross-entropy
    tune: &decay {train.weight_decay: [0.0001, 0.0005], train.lr: [0.004, 0.008]}
  dropout:
    loss: cross-entropy
    tune: {train.dropout: [0.1, 0.3], train.lr: [0.004, 0.008]}
  hinge: {tune: *decay}
  l-softmax:
    sweep: {m: [1, 1.5, 2, 2.5, 3, 4, 6, 8]}
    tune: *decay
  # The margin alone by the end of the training, as in the authors' MNIST run.
  no-floor:
    loss: l-softmax
    lambda_min: 0
    sweep: {m: [2, 4, 6]}
    tune: *decay
  undecayed-head:
    loss: l-softmax
    m: 4
    train: {decay_head: false}
    tune: *decay
seeds: [0, 1, 2, 3, 4]
evaluate: {threats: {}, margins: [], measures: [features]}
