description: The L-Softmax paper's MNIST protocol, with attacks added. For a GPU.
dataset: mnist
model: l-softmax-mnist
train: {steps: 30000, batch_size: 128, optimizer: sgd, lr: 0.1, weight_decay: 0.0005, schedule: step}
methods:
  # The rate drops later than in the authors' code, so lambda falls later too, and to a floor that they advise.
  l-softmax: {lambda_start: 1000, lambda_min: 0.5, anneal: 0.85, sweep: {m: [1, 2, 3, 4]}}
  hinge: {train: {lr: 0.01}}
seeds: [0, 1, 2, 3, 4]
evaluate:
  threats: {linf: [0.05, 0.1], l2: [1, 2]}
  examples: 1000
