name: batch-norm
dataset: digits
model: {name: wide-resnet, depth: 10, widen: 1}
methods: [large-margin]
seeds: [0]
train: {steps: 20, batch_size: 8, lr: 0.01}
evaluate: {threats: {}, margins: [], measures: [], transfer: false}
