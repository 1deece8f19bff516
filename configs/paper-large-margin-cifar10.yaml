description: The large-margin paper's CIFAR-10 protocol on a wide ResNet of depth 58. For several GPUs.
dataset: cifar10
# The depth and top_k are the paper's. The width, the recipe and the grids are ours.
model: {name: wide-resnet, depth: 58, widen: 10}
train:
  epochs: 100
  subset_steps: 10000
  batch_size: 128
  optimizer: sgd
  lr: 0.1
  weight_decay: 0.0005
  schedule: step
  grad_clip: 5
  augment: {shift: 4, flip: true}
validation: {examples: 5000, labels: clean}
tuning: {budget: 4, metric: accuracy, train_size: 10000}
methods:
  cross-entropy:
    tune: {train.lr: [0.03, 0.1], train.dropout: [0, 0.3]}
  hinge:
    tune: {train.lr: [0.01, 0.03], train.dropout: [0, 0.3]}
  large-margin:
    layers: all
    top_k: 9
    aggregate: sum
    alpha: 4
    sweep: {norm: [l1, l2, linf]}
    tune: {gamma: [20, 10000], ce_weight: [0, 1]}
regimes:
  label_noise: [0.2, 0.4, 0.6, 0.8]
  train_size: [0.01, 0.05]
seeds: [0, 1, 2]
evaluate:
  threats: {linf: [2/255, 8/255], l2: [0.25, 0.5]}
  examples: 1000
  cells: clean
