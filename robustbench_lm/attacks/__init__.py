"""Attacks propose points; only the referee scores them.

An attack is `attack(model, x, y, *, threat)` and returns one point per example. It draws from the global
random generators, which the evaluation seeds and restores.
"""

from robustbench_lm.attacks import (
    foolbox_adapter,
    minimum_norm,
    multi_targeted,
    rows,
    search,
    substitute,
    torchattacks_adapter,
)
from robustbench_lm.attacks.suite import Suite, SuiteEntry, load_suite
from robustbench_lm.attacks.target import Attack, Target

__all__ = ["Attack", "Suite", "SuiteEntry", "Target", "load_suite"]
