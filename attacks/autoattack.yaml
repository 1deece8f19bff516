description: The four parts of standard AutoAttack (Croce and Hein 2020). Needs the torchattacks extra.
version: 2
attacks:
  apgd-ce: {attack: "torchattacks:APGD", role: cascade, counts_as: autoattack, steps: 100, loss: ce}
  apgd-t: {attack: "torchattacks:APGDT", role: cascade, counts_as: autoattack, steps: 100}
  fab-t: {attack: "torchattacks:FAB", role: cascade, counts_as: autoattack, steps: 100, multi_targeted: true}
  square: {attack: "torchattacks:Square", role: cascade, counts_as: autoattack, n_queries: 5000, resc_schedule: false}
