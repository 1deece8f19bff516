description: The large-margin paper's MNIST protocol, with CW and the worst case added. For a GPU.
dataset: mnist
model: {name: large-margin-mnist, batch_norm: true}
# The rate, decay and clipping are those of the authors' MNIST code. The length and the grids are ours.
train: {steps: 20000, subset_steps: 10000, batch_size: 256, optimizer: sgd, lr: 0.1, schedule: step, grad_clip: 5}
validation: {examples: 5000, labels: clean}
tuning:
  budget: 12
  metric: accuracy
  tune: {train.dropout: [0, 0.5], train.weight_decay: [0, 0.0005]}
methods:
  cross-entropy:
    tune: {train.lr: [0.01, 0.03, 0.1]}
  hinge:
    tune: {train.lr: [0.003, 0.01, 0.03]}
  large-margin: &margin
    loss: large-margin
    top_k: 9
    alpha: 4
    ce_weight: 1
    sweep: {norm: [l1, l2, linf], layers: [input, all]}
    tune: {gamma: [10, 200, 10000], aggregate: [max, sum]}
  exact:
    <<: *margin
    denominator: exact
    sweep: {norm: [l2, linf]}
    layers: input
    regimes: false
regimes:
  label_noise: [0.2, 0.4, 0.6, 0.8]
  train_size: [68, 550, 5500]
seeds: [0, 1, 2, 3, 4]
evaluate:
  threats: {linf: [0.1, 0.2, 0.3], l2: [1, 2]}
  examples: 2000
  batch_size: 2000
  cells: clean
