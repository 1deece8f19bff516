dataset: digits
model: {name: mlp, width: 8, depth: 1}
train: {steps: 100, lr: 0.02}
methods: [cross-entropy, l-softmax]
seeds: [0]
evaluate: {suite: standard, threats: {linf: [8/255]}, examples: 20, transfer: false}
