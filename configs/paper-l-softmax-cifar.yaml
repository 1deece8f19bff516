description: The L-Softmax paper's CIFAR-10 and CIFAR-100 protocols, with attacks added. For a GPU.
dataset: [cifar10, cifar100]
model: l-softmax-cifar
# For the paper's augmented column, add --set train.augment.shift=4.
train:
  steps: 30000
  batch_size: 128
  optimizer: sgd
  lr: 0.1
  weight_decay: 0.0005
  schedule: step
  augment: {flip: true}
methods:
  # The rate drops later than in the authors' code, so lambda falls later too, and to a floor that they advise.
  l-softmax: {lambda_start: 1000, lambda_min: 0.5, anneal: 0.85, sweep: {m: [1, 2, 3, 4]}}
  hinge: {train: {lr: 0.01}}
seeds: [0, 1, 2, 3, 4]
evaluate:
  threats: {linf: [1/255, 2/255], l2: [0.25, 0.5]}
  examples: 1000
