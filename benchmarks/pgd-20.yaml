attacks:
  pgd: {steps: 20}
