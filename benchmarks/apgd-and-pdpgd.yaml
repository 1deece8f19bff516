description: adv-lib's attacks in L1, which l1.py registers.
attacks:
  apgd-ce: {attack: l1-apgd, role: cascade}
  apgd-t: {attack: l1-apgd, role: cascade, targets: 5}
  pdpgd: {attack: l1-pdpgd, role: cascade}
