description: The standard suite with about ten times the effort.
attacks:
  fgsm:
  pgd: {steps: 20}
  race: {role: cascade}
  second-race:
    attack: race
    role: cascade
    rivals: 20
    heat_budget: 200
    heats: [[15, 1, 0.5], [50, 1, 0.3], [100, 0.4, 1.0], [100, 0.4, 0.1], [200, 0.15, 0.6], [200, 0.15, 0.3]]
  longer-race: {attack: race, role: recheck, share: 0.04, rivals: 3, heats: [[200, 3, 0.2]]}
  patch-search: {role: cascade, share: 0.1, queries: 1000}

  escalated-race:
    attack: race
    role: escalation
    heat_budget: 400
    heats: [[100, 1, 1.0], [400, 0.5, 0.1], [1000, 0.1, 0.5]]
  escalated-search: {attack: patch-search, role: escalation, share: 0.25, queries: 20000}

  boundary-walk: {role: margin}
  longer-walk: {attack: boundary-walk, role: margin, rivals: 20, heats: [[20, 4], [40, 2]], steps: 80, smoothing: 0.8}
