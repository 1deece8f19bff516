description: Every key of a suite file, and every setting of the built-in attacks, in release ac9bac7.
attacks:
  fgsm:
  pgd: {steps: 2, step_size: 0.5, random_start: false}
  cw: {steps: 2, searches: 1, step_size: 0.2, initial_c: 1, confidence: 0}
  ddn: {steps: 2, role: compare}
  deepfool: {steps: 2, norms: l2}
  library: {attack: "foolbox:LinfPGD", steps: 2}
  corner: {attack: released-attack, sign: -1}
  race: {role: cascade, rivals: 2, heats: [[1, 1, 0.5], [3, 0.5, 0.1]], reach: 1, heat_budget: 5}
  again: {attack: race, role: recheck, share: 0.1, heats: [[2, 1, 0.5]]}
  patch-search: {role: escalation, queries: 3}
  boundary-walk: {role: margin, rivals: 2, heats: [[1, 1]], steps: 4, smoothing: 0.1}
