description: Everything in the standard suite, then many restarts on the examples that are nearest to breaking.
version: 4
extends: standard
attacks:
  restarts:
    attack: annealed-race
    role: follow-up
    target_classes: 20
    rounds:
      - {steps: 1, share: 2, smoothing: 0.5}
      - {steps: 5, share: 0.5, smoothing: 0.8}
      - {steps: 30, share: 0.1, smoothing: 0.8, noise: 1.2}
    round_budget: 15
    patience: 5
  # One step can rank a class far too low for the restarts ever to try it.
  every-class:
    attack: annealed-race
    role: follow-up
    share: 0.2
    target_classes: 20
    rounds: [{steps: 8, share: 9, smoothing: 0.8}]
  longer-search: {attack: patch-search, role: follow-up, share: 0.01, queries: 1000}
  longest-search: {attack: patch-search, role: last-resort, share: 0.25, queries: 20000}

  longer-walk:
    attack: boundary-walk
    role: margin
    target_classes: 20
    rounds:
      - {steps: 20, keep: 4}
      - {steps: 40, keep: 2}
    steps: 80
    smoothing: 0.8
