description: Chooses on validation data the default settings of the three losses that train on attacks.
dataset: mnist-5k
model: {name: cnn-small, width: 8, features: 64}
train: {steps: 300, lr: 0.006}
validation: {examples: 400}
tuning: {metric: robust_accuracy}
methods:
  adversarial: {eps: 0.1, tune: {warmup: [0, 0.2, 0.5]}}
  trades: {eps: 0.1, tune: {beta: [1, 3, 6]}}
  mma: {tune: {d_max: [0.15, 0.2, 0.3]}}
seeds: [0]
evaluate: {suite: standard, threats: {linf: [0.1]}, margins: [], examples: 200, transfer: false, measures: []}
