description: FGSM and PGD for comparison, then multi-targeted PGD and a gradient-free search. Escalates by itself.
version: 3
attacks:
  fgsm:
  pgd: {steps: 20}
  race: {role: cascade}
  longer-race:
    attack: race
    role: recheck
    share: 0.01
    target_classes: 2
    rounds: [{steps: 50, share: 2, smoothing: 0.6}]
  patch-search: {role: cascade, share: 0.02, queries: 50}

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

  noisy-follow-up:
    attack: annealed-race
    role: follow-up
    share: 0.1
    rounds:
      - {steps: 1, share: 9, smoothing: 1.5}
      - {steps: 24, share: 1, smoothing: 1.5, noise: 1.2}
    round_budget: 72
  jittered-race: {role: follow-up}

  boundary-walk: {role: margin, jitter: 0.25}
