"""What the audit's signs mean for a result. Any sign that is not listed here casts doubt on the worst case."""

#: These say why a proof is missing, and cast no doubt on any metric.
UNPROVED = frozenset({"not-certified", "no-exact-step", "undecided"})
#: These say how the model was scored, and cast no doubt on any metric either.
REMARKS = UNPROVED | {"random-model"}
#: These say that the threat allows more than it may be meant to.
ADVICE = frozenset({"undeclared-columns"})
#: These say that FGSM, PGD or CW is weak on the model. The worst case does not rest on those attacks.
TEXTBOOK_ONLY = frozenset({"masked-gradients", "zero-gradients", "one-step-beats-many", "probability-output"})


def doubts_worst_case(sign: str) -> bool:
    """Whether the worst case itself may be too high, and not only what the textbook attacks leave."""
    return sign not in TEXTBOOK_ONLY | REMARKS | ADVICE
