description: Whether the large-margin loss's lead under attack in cifar10-claims is that of its learning rate.
# It reads a file in the working folder, which reports/README.md describes.
dataset: {path: cifar10-subset.npz}
class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
model: {name: cnn-fast, width: 64}
train:
  epochs: 7
  batch_size: 125
  optimizer: muon
  lr: 0.04
  momentum: 0.6
  weight_decay: 0.3
  schedule: linear
  augment: {shift: 2, flip: true}
  precision: float32
# Both losses at both of the rates that tuning chose there. The baseline is cross-entropy at the higher one.
methods:
  cross-entropy:
    sweep: {train.lr: [0.08, 0.04]}
  large-margin:
    gamma: 0.3
    sweep: {train.lr: [0.08, 0.04]}
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: standard
  threats: {linf: [1/255]}
  margins: []
  measures: []
  examples: 200
  transfer: false
