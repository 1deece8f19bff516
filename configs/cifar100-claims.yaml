description: L-Softmax, and the large-margin loss against 1, 9 or all wrong classes, on 14,000 CIFAR-100 images.
# It reads a file in the working folder, which reports/README.md describes.
dataset: {path: cifar100-subset.npz}
model: {name: cnn-fast, width: 64}
train:
  epochs: 5
  batch_size: 125
  optimizer: muon
  lr: 0.04
  momentum: 0.6
  weight_decay: 0.3
  schedule: linear
  augment: {shift: 2, flip: true}
  precision: float32
validation: {examples: 1000, labels: clean}
tuning: {budget: 2}
methods:
  cross-entropy:
    tune: {train.lr: [0.04, 0.08]}
  l-softmax:
    tune:
      - {m: 2, lambda_min: 5}
      - {m: 4, lambda_min: 20}
  # Without cross-entropy, as in the paper. At the features, a further class costs only a pass through the head.
  large-margin:
    layers: [pool]
    aggregate: sum
    ce_weight: 0
    sweep: {top_k: [1, 9, 99]}
    tune: {gamma: [1, 10]}
seeds: [0, 1, 2]
evaluate: {threats: {}, margins: [], measures: []}
