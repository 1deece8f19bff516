description: Every key and role of a suite file in the manual of 0d75add.
attacks:
  fgsm:
  pgd: {steps: 2, step_size: 0.5, random_start: false}
  deepfool: {steps: 2, norms: l2, role: compare}
  library: {attack: "foolbox:LinfPGD", steps: 2}
  own: {attack: corner, sign: -1}
  race: {role: cascade, target_classes: 2, rounds: [[1, 1, 0.5], [3, 0.5, 0.1]], reach: 1, round_budget: 5}
  again: {attack: race, role: recheck, share: 0.1, rounds: [[2, 1, 0.5]]}
  patch-search: {role: escalation, queries: 3}
  after: {attack: patch-search, role: follow-up, queries: 2}
  averaged-pgd: {role: last-resort, samples: 2, steps: 2}
  boundary-walk: {role: margin, target_classes: 2, rounds: [[1, 1]], steps: 4, smoothing: 0.1, jitter: 0.1}
