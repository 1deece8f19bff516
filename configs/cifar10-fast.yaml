description: Three losses on 10,000 CIFAR-10 images, on a net that reaches 80% in about two CPU-minutes.
# It reads a file in the working folder, which reports/README.md describes. For all of CIFAR-10 on a GPU, add
#   --set dataset=cifar10 --set model.width=256 --set train.batch_size=1000 --set train.epochs=12
dataset: {path: cifar10-subset.npz}
class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
model: {name: cnn-fast, width: 64}
# The recipe and the losses' settings were chosen on the last 2,000 training images, with the rest to train on.
train:
  epochs: 7
  batch_size: 125
  optimizer: muon
  lr: 0.04
  momentum: 0.6
  weight_decay: 0.3
  schedule: linear
  augment: {shift: 2, flip: true}
methods:
  cross-entropy: {loss: cross-entropy}
  l-softmax: {loss: l-softmax, m: 2, lambda_min: 5}
  large-margin: {loss: large-margin, gamma: 0.3}
seeds: [0, 1, 2]
evaluate:
  suite: standard
  threats: {linf: [0.5/255, 1/255, 2/255]}
  margins: [l2]
  examples: 150
  transfer: false
