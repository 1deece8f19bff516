description: Whether L-Softmax helps logistic regression and an MLP as it does a CNN, on MNIST.
dataset: mnist
model: [linear, {name: mlp, width: 128}, {name: cnn-small, width: 8, features: 64}]
train: {epochs: 2, subset_steps: 500, batch_size: 64, optimizer: adam, weight_decay: 0.0001, precision: float32}
validation: {examples: 2000, labels: clean}
tuning: {budget: 4, train_size: 10000}
methods:
  cross-entropy:
    tune: {train.lr: [0.001, 0.002, 0.004, 0.008]}
  l-softmax:
    tune: {m: [2, 4], train.lr: [0.002, 0.008]}
seeds: [0, 1, 2, 3, 4]
evaluate: {threats: {}, margins: [], measures: []}
