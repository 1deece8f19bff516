description: What m, the net, the layers, top_k and the denominator each change, on 5,000 MNIST images. Not tuned.
dataset: mnist-5k
model: [linear, {name: mlp, width: 64}, {name: cnn-small, width: 8, features: 64}]
train: {steps: 400, batch_size: 64, optimizer: adam, lr: 0.006}
methods:
  # The baseline is m = 1: cross-entropy with the same head.
  l-softmax:
    lambda_min: 5
    train: {weight_decay: 0.0005}
    sweep: {m: [1, 1.5, 2, 2.5, 4, 6, 8]}
  cross-entropy:
  # The large-margin loss on probabilities, as in its authors' code.
  probabilities: &probabilities
    loss: large-margin
    scores: probabilities
    norm: l2
    gamma: 100
    alpha: 4
    ce_weight: 0
    sweep: {layers: [input, all], denominator: [constant, exact]}
  probabilities top_k=9:
    <<: *probabilities
    layers: all
    top_k: 9
    aggregate: sum
    sweep: {}
  # On logits, where its quotient is a first-order distance.
  logits: &logits
    <<: *probabilities
    scores: logits
    gamma: 2
    alpha: 2
  # A margin far beyond reach: the logits grow without bound.
  logits gamma=200:
    <<: *logits
    layers: all
    gamma: 200
    alpha: 4
    sweep: {denominator: [constant, exact]}
seeds: [0, 1, 2]
evaluate:
  suite: [textbook, standard]
  threats: {linf: [0.1], l2: [1.5]}
  margins: [l2]
  examples: 200
  transfer: false
  measures: [features, verification]
