description: The fast suite, FGSM and PGD for comparison, and longer runs on the examples nearest to breaking.
version: 4
extends: fast
attacks:
  fgsm:
  pgd: {steps: 20}
  # Less smoothing than before finds other local minima, and every class gets a second start.
  second-race:
    attack: annealed-race
    role: follow-up
    share: 0.3
    rounds:
      - {steps: 1, share: 9, smoothing: 0.3}
      - {steps: 6, share: 2, smoothing: 0.3}
      - {steps: 20, share: 0.6, smoothing: 0.4, noise: 1.2}
    round_budget: 40
    patience: 3
    restart_runs: 8
    restart_steps: 40
  longer-jitter: {attack: jittered-race, role: follow-up}
