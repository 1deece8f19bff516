plugins: [plugins.py]
dataset: digits
model: {name: mlp, width: 6, depth: 1}
train: {steps: 60, lr: 0.02}
methods:
  focal: {}
  one-step: {}
  mapped: {}
  centres: {}
  normed: {loss: large-margin, model: normed}
  normed-centres: {loss: centres, model: normed}
  late-free: {}
  thawing: {}
seeds: [0]
evaluate: {threats: {}, margins: [], measures: [], examples: 10, transfer: false}
