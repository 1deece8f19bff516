description: The standard suite with about ten times the effort.
version: 1
attacks:
  fgsm:
  pgd: {steps: 20}
  race: {role: cascade}
  second-race:
    attack: race
    role: cascade
    target_classes: 20
    round_budget: 200
    rounds: [[15, 1, 0.5], [50, 1, 0.3], [100, 0.4, 1.0], [100, 0.4, 0.1], [200, 0.15, 0.6], [200, 0.15, 0.3]]
  longer-race: {attack: race, role: recheck, share: 0.04, target_classes: 3, rounds: [[200, 3, 0.2]]}
  patch-search: {role: cascade, share: 0.1, queries: 1000}

  escalated-race:
    attack: race
    role: escalation
    round_budget: 400
    rounds: [[100, 1, 1.0], [400, 0.5, 0.1], [1000, 0.1, 0.5]]
  averaged-pgd: {role: escalation}
  substitute: {role: escalation}
  escalated-search: {attack: patch-search, role: escalation, share: 0.25, queries: 20000}

  boundary-walk: {role: margin}
  longer-walk: {attack: boundary-walk, role: margin, target_classes: 20, rounds: [[20, 4], [40, 2]], steps: 80, smoothing: 0.8}
