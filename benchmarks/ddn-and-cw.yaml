description: DDN with Foolbox's defaults, and CW with its nine values of c but 200 steps for each, not 10,000.
attacks:
  ddn: {role: margin, steps: 100}
  cw: {role: margin, searches: 9, steps: 200, step_size: 0.1}
