description: Eleven methods on MNIST under FGSM, PGD, CW and the worst case, and under threats that none trained for.
dataset: mnist
model: {name: cnn-small, width: 8, features: 64, activation: gelu}
train: {epochs: 3, subset_steps: 600, batch_size: 64, optimizer: adam, lr: 0.006}
validation: {examples: 2000, labels: clean}
tuning: {budget: 4, train_size: 10000, metric: robust_accuracy, eps: 0.1}
methods:
  cross-entropy:
    tune: {train.lr: [0.002, 0.004, 0.008, 0.016]}
  dropout-decay:
    loss: cross-entropy
    train: {dropout: 0.3}
    tune: {train.weight_decay: [0.001, 0.004], train.lr: [0.002, 0.006]}
  l2-svm:
    tune: {train.weight_decay: [0.001, 0.004], train.lr: [0.002, 0.006]}
  l-softmax:
    tune: {m: [2, 4], train.weight_decay: [0.0005, 0.003]}
  # The denominator is a constant in the backward pass, as in the paper. Everything else is open to tuning.
  large-margin:
    tune:
      - {scores: logits, norm: linf, layers: input, gamma: 0.2, ce_weight: 0.01, train.weight_decay: [0.0001, 0.0005]}
      - {gamma: 100, alpha: 4, ce_weight: 0}
      - {gamma: 1, ce_weight: 1}
  # The form in its authors' MNIST code, behind the paper's claim about attacks.
  large-margin-authors:
    loss: large-margin
    norm: linf
    layers: [input, conv1, conv2]
    scale_by_size: true
    alpha: 4
    ce_weight: 0
    train: {grad_clip: 5}
    tune: {gamma: [1000, 10000], train.lr: [0.003, 0.006]}
  large-margin-exact:
    loss: large-margin
    denominator: exact
    scores: logits
    layers: input
    tune:
      - {norm: linf, gamma: [0.12, 0.17], ce_weight: 0.03}
      - {norm: l2, gamma: [2, 3], ce_weight: 0.3}
  cross-lipschitz:
    projections: 2
    tune: {weight: [0.06, 0.2], train.lr: [0.004, 0.01]}
  box-margin:
    tune: {eps: [0.1, 0.14], train.lr: [0.004, 0.01]}
  n-fgsm:
    tune: {eps: [0.1, 0.14], train.lr: [0.004, 0.01]}
  adversarial:
    steps: 3
    tune: {eps: [0.1, 0.14], train.lr: [0.004, 0.01]}
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: [standard, textbook]
  threats: {linf: [0.1, 0.3], l2: [2], l1: [8], l0: [4], patch: [3], rotation: [30], corruptions: [4]}
  margins: [l2]
  examples: 200
