description: The fast suite, FGSM and PGD for comparison, and longer runs on the examples nearest to breaking.
version: 4
extends: fast
attacks:
  fgsm:
  pgd: {steps: 20}
