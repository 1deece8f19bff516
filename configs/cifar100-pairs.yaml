description: Whether L-Softmax's features tell apart pairs from 20 CIFAR-100 classes that it never trained on.
# It reads what reports/hold_out_classes.py writes to the working folder.
dataset: {path: cifar100-held-out/seen.npz}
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
# On the accuracy of the 80 classes that are seen.
tuning: {budget: 2}
methods:
  cross-entropy:
    tune: {train.lr: [0.04, 0.08]}
  l-softmax:
    tune:
      - {m: 2, lambda_min: 5}
      - {m: 4, lambda_min: 20}
seeds: [0, 1, 2]
evaluate:
  threats: {}
  margins: []
  measures: [verification]
  pairs: {file: cifar100-held-out/pairs.txt, images: cifar100-held-out/images}
