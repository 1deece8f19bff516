description: The worst case and its audit alone, with no FGSM or PGD for comparison. Escalates by itself.
version: 3
attacks:
  annealed-race: {role: cascade}
  another-race:
    attack: annealed-race
    role: recheck
    share: 0.01
    target_classes: 1
    rounds: [{steps: 15, share: 1, smoothing: 0.8}]
  short-search: {attack: patch-search, role: cascade, share: 0.02, queries: 16}
  jittered-race: {role: cascade, trial_classes: 1, trial_steps: 12}

  escalated-race:
    attack: race
    role: escalation
    rounds:
      - {steps: 10, share: 1, smoothing: 1.0}
      - {steps: 40, share: 0.5, smoothing: 0.1}
      - {steps: 100, share: 0.1, smoothing: 0.5}
  averaged-pgd: {role: escalation}
  substitute: {role: escalation}
  escalated-search: {attack: patch-search, role: escalation, share: 0.25, queries: 2000}

  boundary-walk: {role: margin, jitter: 0.25}
