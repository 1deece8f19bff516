description: Nine methods on Fashion-MNIST under attack in Linf, L2 and L1, each tuned with four trainings.
dataset: fashion-mnist
model: {name: cnn-small, width: 8, features: 64, activation: gelu}
train: {epochs: 2, subset_steps: 500, batch_size: 64, optimizer: adam, lr: 0.006}
validation: {examples: 2000, labels: clean}
tuning: {budget: 4, train_size: 10000, metric: robust_accuracy, eps: 0.05}
methods:
  cross-entropy:
    tune: {train.lr: [0.002, 0.004, 0.008, 0.016]}
  dropout-decay:
    loss: cross-entropy
    train: {dropout: 0.3}
    tune: {train.weight_decay: [0.001, 0.004], train.lr: [0.002, 0.006]}
  l-softmax:
    tune: {m: [2, 4], train.weight_decay: [0.0005, 0.003]}
  # The denominator is a constant in the backward pass, as in the paper. Everything else is open to tuning.
  large-margin:
    tune:
      - {scores: logits, norm: linf, layers: input, gamma: [0.1, 0.2], ce_weight: 0.01}
      - {gamma: 100, alpha: 4, ce_weight: 0}
      - {gamma: 1, ce_weight: 1}
  large-margin-exact:
    loss: large-margin
    denominator: exact
    scores: logits
    layers: input
    tune:
      - {norm: linf, gamma: [0.06, 0.1], ce_weight: 0.03}
      - {norm: l2, gamma: [1, 2], ce_weight: 0.3}
  cross-lipschitz:
    projections: 2
    tune: {weight: [0.2, 0.6], train.lr: [0.004, 0.01]}
  box-margin:
    tune: {eps: [0.05, 0.08], train.lr: [0.004, 0.01]}
  n-fgsm:
    tune: {eps: [0.05, 0.08], train.lr: [0.004, 0.01]}
  adversarial:
    steps: 3
    tune: {eps: [0.05, 0.08], train.lr: [0.004, 0.01]}
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: standard
  threats: {linf: [0.05, 0.1], l2: [1], l1: [5]}
  margins: [l2]
  examples: 200
