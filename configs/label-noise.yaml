description: Four margin losses and n-fgsm against four methods made for noisy labels, on 3,000 MNIST images.
dataset: mnist
model: {name: mlp, width: 128, activation: gelu}
# 27 epochs of the subset, which is long enough to memorise wrong labels.
train: {steps: 640, batch_size: 128, optimizer: adam, lr: 0.004}
# Someone with noisy labels has no clean ones to validate on.
validation: {examples: 2000, labels: noisy}
tuning: {budget: 4, metric: accuracy, train_size: 3000}
methods:
  cross-entropy:
    tune: {train.lr: [0.0005, 0.001, 0.002, 0.004]}
  l-softmax:
    m: 2
    train: {weight_decay: 0.0005}
    tune: {lambda_min: [5, 20], train.lr: [0.001, 0.004]}
  large-margin:
    tune:
      - {ce_weight: 1, train.lr: [0.001, 0.004]}
      - {layers: dense2, top_k: 9, aggregate: sum, gamma: 20, ce_weight: 0, train.lr: [0.001, 0.004]}
  large-margin-exact:
    loss: large-margin
    denominator: exact
    scores: logits
    layers: input
    gamma: 2
    tune: {ce_weight: [0.1, 1], train.lr: [0.001, 0.004]}
  box-margin:
    tune: {eps: [0.05, 0.1], train.lr: [0.001, 0.004]}
  # It shows whether box-margin's gain is its own, or comes with any training against small changes.
  n-fgsm:
    tune: {eps: [0.05, 0.1], train.lr: [0.001, 0.004]}
  gce:
    tune: {q: [0.7, 0.9], train.lr: [0.001, 0.004]}
  nce-rce:
    tune: {beta: [0.1, 1], train.lr: [0.001, 0.004]}
  elr:
    tune: {weight: [3, 7], train.lr: [0.001, 0.004]}
  co-teaching:
    tune: {warmup: [0.1, 0.3], train.lr: [0.001, 0.004]}
regimes:
  label_noise: [0.4, 0.8]
  asymmetric_noise: {rates: [0.4], map: {7: 1, 2: 7, 5: 6, 6: 5, 3: 8}}
  instance_noise: [0.4]
  noise_train_size: 3000
seeds: [0, 1, 2, 3, 4]
evaluate: {threats: {}, margins: [], measures: [], examples: 100, transfer: false}
