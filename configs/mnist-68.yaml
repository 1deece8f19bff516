description: A wider search for the large-margin paper's gain at 68 examples. The full-data condition is only a short run.
dataset: mnist
model: {name: cnn-small, width: 8, features: 64}
train: {steps: 300, batch_size: 64, optimizer: adam, lr: 0.006}
validation: {examples: 2000, labels: clean}
# As in the paper, every loss may use dropout and weight decay.
tuning:
  budget: 24
  train_size: 68
  tune: {train.dropout: [0, 0.4], train.weight_decay: [0, 0.004]}
methods:
  cross-entropy:
    tune: {train.lr: [0.0005, 0.001, 0.002, 0.004, 0.008, 0.016]}
  large-margin:
    denominator: constant
    scores: probabilities
    norm: l2
    layers: all
    alpha: 2
    ce_weight: 1
    tune:
      - {gamma: [10, 10000]}
      - {gamma: 200, ce_weight: 0, layers: dense, top_k: 9, aggregate: sum}
      - {gamma: [2, 5], scores: logits}
      - {gamma: 3, scores: logits, layers: input}
  large-margin-exact:
    loss: large-margin
    denominator: exact
    scores: logits
    norm: l2
    layers: input
    alpha: 2
    ce_weight: 1
    tune:
      - {gamma: [2, 3, 4]}
      - {gamma: [2, 5], layers: all}
      - {gamma: 0.2, norm: linf, ce_weight: 0.1}
regimes: {train_size: [68]}
seeds: [0, 1, 2, 3, 4]
evaluate: {threats: {}, margins: [], measures: []}
