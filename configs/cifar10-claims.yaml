description: The two papers' CIFAR-10 claims, on 9,000 images and a net near 80%, with four trainings to tune each loss.
# It reads two files in the working folder, which reports/README.md describes.
dataset: {path: cifar10-subset.npz}
class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
model: {name: cnn-fast, width: 64}
train:
  epochs: 7
  subset_steps: 140
  batch_size: 125
  optimizer: muon
  lr: 0.04
  momentum: 0.6
  weight_decay: 0.3
  schedule: linear
  augment: {shift: 2, flip: true}
validation: {examples: 1000, labels: clean}
# Each condition is tuned at its own size: what suits 2,500 images regularises too much on 9,000.
tuning:
  budget: 4
  metric: accuracy
  tune: {train.lr: [0.04, 0.08]}
# Each loss tries its settings in cifar10-fast, and one stronger form.
methods:
  cross-entropy:
    tune: {train.weight_decay: [0.3, 1]}
  l-softmax:
    tune:
      - {m: 2, lambda_min: 5}
      - {m: 4, lambda_min: 20}
  large-margin:
    tune:
      - {gamma: 0.3}
      - {layers: [pool], top_k: 9, aggregate: sum, gamma: 10, ce_weight: 0}
regimes:
  label_noise: [0.4]
  label_file: {path: cifar10n-subset.csv, columns: [worse_label]}
  train_size: [500, 2500]
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: standard
  threats: {linf: [0.5/255, 1/255]}
  margins: []
  measures: []
  examples: 200
  cells: clean
  transfer: false
