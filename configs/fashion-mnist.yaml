description: Eight methods on all of Fashion-MNIST, each tuned with six trainings. Under 90 minutes on two cores.
dataset: fashion-mnist
model: {name: cnn-small, width: 8, features: 64}
train: {epochs: 2, subset_steps: 500, batch_size: 64, optimizer: adam, lr: 0.006}
validation: {examples: 2000, labels: clean}
# The main cell is tuned for its worst case, and every other for its accuracy. One list of candidates serves
# them all, so each has strong settings for robustness and gentle ones for heavy noise.
tuning: {budget: 6, train_size: 10000, metric: robust_accuracy, eps: 0.05}
methods:
  cross-entropy:
    tune: {train.lr: [0.0005, 0.001, 0.002, 0.004, 0.008, 0.016]}
  dropout-decay:
    loss: cross-entropy
    tune:
      - {train.dropout: 0.2, train.weight_decay: 0.0001, train.lr: [0.002, 0.006]}
      - {train.dropout: 0.3, train.weight_decay: [0.001, 0.004], train.lr: [0.002, 0.006]}
  l2-svm:
    tune: {train.weight_decay: [0, 0.001], train.lr: [0.0005, 0.002, 0.006]}
  l-softmax:
    m: 4
    lambda_min: 5
    train: {weight_decay: 0.0005}
    tune:
      - {m: [2, 4], train.weight_decay: [0.0005, 0.003]}
      - {m: 2, lambda_min: 20, train.lr: [0.0007, 0.002]}
  # The denominator is a constant in the backward pass, as in the paper. Everything else is open to tuning.
  large-margin:
    denominator: constant
    scores: probabilities
    norm: l2
    layers: all
    gamma: 1
    alpha: 2
    ce_weight: 0
    tune:
      - {scores: logits, norm: linf, layers: input, gamma: 0.1, ce_weight: 0.01, train.weight_decay: [0.0001, 0.0005]}
      - {gamma: 100, alpha: 4}
      - {ce_weight: 1}
      - {alpha: 1.2, ce_weight: 10, train.lr: 0.002}
      - {layers: dense, top_k: 9, aggregate: sum, gamma: 20, train.lr: 0.002}
  large-margin-exact:
    loss: large-margin
    denominator: exact
    scores: logits
    norm: l2
    layers: input
    gamma: 1
    alpha: 2
    ce_weight: 1
    tune:
      - {norm: linf, gamma: [0.08, 0.12], ce_weight: 0.03}
      - {gamma: 2, ce_weight: 0.3}
      - {gamma: 1, ce_weight: 1}
      - {gamma: 2, alpha: 1.2, ce_weight: 3, train.lr: 0.003}
      - {alpha: 1.2, ce_weight: 10, train.lr: 0.002}
  cross-lipschitz:
    projections: 2
    tune: {weight: [0.02, 0.06, 0.2], train.lr: [0.004, 0.01]}
    regimes: false
  adversarial:
    steps: 3
    tune: {eps: [0.05, 0.075, 0.1], train.lr: [0.004, 0.01]}
    regimes: false
regimes:
  label_noise: [0.2, 0.4, 0.6, 0.8]
  noise_train_size: 10000
  train_size: [68, 600]
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: [textbook, standard]
  threats: {linf: [0.05, 0.1], l2: [0.5, 1]}
  margins: [l2]
  examples: 250
  cells: clean
