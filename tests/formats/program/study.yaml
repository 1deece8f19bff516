name: released
description: The config keys in the manual of 0d75add, less those that need images.
plugins: [plugins.py]
dataset: {name: blobs, spread: 0.07}
model: {name: tanh-net, width: 6}
class_names: [left, right, top]
seeds: [0]
train:
  epochs: 1
  steps: 30
  subset_steps: 25
  batch_size: 32
  optimizer: adamw
  lr: 0.05
  momentum: 0.8
  weight_decay: 1e-4
  schedule: cosine
  grad_clip: 5
  dropout: 0.05
  augment: {shift: 0, flip: false}
  precision: float32
  deterministic: true
methods:
  cross-entropy: {loss: cross-entropy}
  centres: {loss: awp, model: linear, regimes: false}
  own: {loss: mart, train: {lr: 0.04}, sweep: {weight: [0.02]}, regimes: false}
  angular: {loss: l-softmax, tune: {m: [1, 2]}, regimes: false}
regimes:
  label_noise: [0.2]
  asymmetric_noise: {rates: [0.2], map: {0: 1}}
  label_file: {path: labels.csv, columns: [crowd]}
  leftmost: [{rate: 0.1}]
  train_size: [150]
  noise_train_size: 150
  cross: false
validation: {examples: 30, labels: clean, checkpoint: selected}
tuning: {budget: 2, metric: robust_accuracy, eps: 0.05, train_size: 150, tune: {}}
evaluate:
  suite: [suite.yaml]
  threats: {linf: [8/255], l2: [0.1]}
  margins: [l2]
  examples: 20
  cells: clean
  transfer: true
  measures: [features, verification, layer-margins]
  metrics: [calibration_error, balanced_accuracy]
  gaussian_noise: [0.1]
  pairs:
  batch_size: 16
  certify: true
  exact_seconds: 1
