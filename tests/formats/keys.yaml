# Its training keys are pinned in test_formats.py: every built-in loss, and every kind of cell and of tuning.
dataset: digits
model: [linear, mlp, cnn-small]
methods: [cross-entropy, hinge, l2-svm, l-softmax, large-margin, cross-lipschitz, adversarial, trades, mma]
seeds: [0]
regimes: {label_noise: 0.2, asymmetric_noise: {rates: 0.4, map: {7: 1}}, train_size: 100}
tuning: {tune: {train.lr: [0.01, 0.02]}}
