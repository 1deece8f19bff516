description: FGSM, PGD and CW as papers cite them, from Foolbox. Masked gradients can fool all three.
version: 1
attacks:
  fgsm:
  pgd: {steps: 20}
  cw: {searches: 5, steps: 100}
