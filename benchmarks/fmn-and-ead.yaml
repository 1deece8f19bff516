description: Foolbox's minimum-norm attacks in L1.
attacks:
  fmn: {attack: "foolbox:L1FMNAttack", role: margin, steps: 1000}
  ead: {attack: "foolbox:EADAttack", role: margin, steps: 200, decision_rule: L1}
