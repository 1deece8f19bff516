description: The suite of the baseline `own`, with the names that its settings have today.
attacks:
  fgsm:
  pgd: {steps: 2, step_size: 0.5, random_start: false}
  cw: {steps: 2, searches: 1, step_size: 0.2, initial_c: 1, confidence: 0}
  ddn: {steps: 2, role: compare}
  deepfool: {steps: 2, norms: l2}
  library: {attack: "foolbox:LinfPGD", steps: 2}
  corner: {attack: released-attack, sign: -1}
  race: {role: cascade, target_classes: 2, rounds: [[1, 1, 0.5], [3, 0.5, 0.1]], reach: 1, round_budget: 5}
  again: {attack: race, role: recheck, share: 0.1, rounds: [[2, 1, 0.5]]}
  patch-search: {role: escalation, queries: 3}
  boundary-walk: {role: margin, target_classes: 2, rounds: [[1, 1]], steps: 4, smoothing: 0.1}
