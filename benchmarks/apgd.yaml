attacks:
  apgd-ce: {attack: "torchattacks:APGD", role: cascade, steps: 100, loss: ce}
