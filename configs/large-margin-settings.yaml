description: The large-margin loss's layers, gamma and second derivatives, on MNIST under attack in L2.
dataset: mnist
model: {name: cnn-small, width: 8, features: 64}
train: {epochs: 1, subset_steps: 300, batch_size: 64, optimizer: adam, lr: 0.006, precision: float32}
validation: {examples: 2000, labels: clean}
tuning: {budget: 3, train_size: 10000}
methods:
  cross-entropy:
    tune: &rates {train.lr: [0.003, 0.006, 0.012]}
  cross-entropy gelu:
    loss: cross-entropy
    model: &gelu {name: cnn-small, width: 8, features: 64, activation: gelu}
    tune: *rates
  # The paper's form: probabilities, a constant denominator and no cross-entropy.
  paper:
    loss: large-margin
    alpha: 4
    ce_weight: 0
    sweep: {layers: [input, conv1, conv2, dense, all]}
    tune: {gamma: [10, 100, 1000]}
  all-layers:
    loss: large-margin
    alpha: 4
    ce_weight: 0
    sweep: {gamma: [1, 10, 100, 1000]}
    tune: *rates
  # The first-order distance at the input, with and without the second derivatives.
  relu: &distance
    loss: large-margin
    scores: logits
    layers: input
    ce_weight: 0.3
    sweep: {denominator: [constant, exact]}
    tune: {gamma: [1, 2, 4]}
  gelu:
    <<: *distance
    model: *gelu
  exact:
    <<: *distance
    denominator: exact
    sweep: {gamma: [0.5, 1, 2, 4, 8]}
    tune: *rates
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: standard
  threats: {l2: [1.5]}
  margins: []
  measures: []
  examples: 200
  transfer: false
