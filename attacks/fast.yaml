description: The worst case and its audit alone, with no FGSM or PGD for comparison. Escalates by itself.
version: 2
attacks:
  annealed-race: {role: cascade}
  another-race: {attack: annealed-race, role: recheck, share: 0.01, target_classes: 1, rounds: [[15, 1, 0.8, 0]]}
  short-search: {attack: patch-search, role: cascade, share: 0.02, queries: 16}

  escalated-race:
    attack: race
    role: escalation
    rounds: [[10, 1, 1.0], [40, 0.5, 0.1], [100, 0.1, 0.5]]
  averaged-pgd: {role: escalation}
  substitute: {role: escalation}
  escalated-search: {attack: patch-search, role: escalation, share: 0.25, queries: 2000}

  jittered-race: {role: follow-up, trial_classes: 1, trial_steps: 12}

  boundary-walk: {role: margin, jitter: 0.25}
