description: Four losses on 10,000 CIFAR-10 images, with people's noisy labels. Reads two files in the working folder.
# reports/README.md says what the files hold.
dataset: {path: cifar10-subset.npz}
class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
model: {name: cnn-small, width: 8, features: 64}
train: {steps: 600, subset_steps: 200, batch_size: 64, optimizer: adam, lr: 0.004}
validation: {examples: 1000, labels: clean}
tuning: {budget: 3, metric: accuracy}
methods:
  cross-entropy:
    tune:
      - {train.lr: [0.002, 0.004]}
      - {train.dropout: 0.3, train.weight_decay: 0.001}
  l-softmax:
    train: {weight_decay: 0.0005}
    tune:
      - {m: 2, lambda_min: [5, 20]}
      - {m: 4, lambda_min: 20}
  large-margin:
    denominator: constant
    scores: probabilities
    norm: l2
    layers: all
    gamma: 1
    alpha: 2
    ce_weight: 1
    tune:
      - {gamma: [1, 3]}
      - {layers: dense, top_k: 9, aggregate: sum, gamma: 10, ce_weight: 0}
  large-margin-exact:
    loss: large-margin
    denominator: exact
    scores: logits
    norm: l2
    layers: input
    alpha: 2
    tune:
      - {gamma: 0.3, ce_weight: [1, 3]}
      - {gamma: 1, ce_weight: 3}
regimes:
  label_file: {path: cifar10n-subset.csv, columns: [aggre_label, worse_label]}
  train_size: [500]
seeds: [0, 1, 2]
evaluate:
  suite: [textbook, standard]
  threats: {linf: [2/255], l2: [0.25]}
  margins: [l2]
  examples: 150
  cells: clean
