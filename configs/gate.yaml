description: The small study that this project's CI checks against reports/baselines/gate.
dataset: digits
model: {name: mlp, width: 64}
train: {epochs: 15, lr: 0.005}
# Only methods that train stably and stay far from the audit's limits, so that any processor agrees.
methods:
  cross-entropy: {loss: cross-entropy}
  l-softmax: {loss: l-softmax, m: 2}
  adversarial: {loss: adversarial, eps: 0.1, steps: 3}
seeds: [0, 1, 2, 3, 4]
evaluate:
  suite: standard
  threats: {linf: [0.1]}
  margins: [l2]
  measures: []
  transfer: false
