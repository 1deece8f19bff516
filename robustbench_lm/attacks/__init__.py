"""Attacks propose points; only the referee scores them.

An attack is `attack(model, x, y, *, threat)` and returns one point per example. It draws from the global
random generators, which the evaluation seeds and restores.
"""

from robustbench_lm.attacks import foolbox_adapter as foolbox_adapter
from robustbench_lm.attacks import race as race
from robustbench_lm.attacks import search as search
from robustbench_lm.attacks import torchattacks_adapter as torchattacks_adapter
from robustbench_lm.attacks import walk as walk
from robustbench_lm.attacks.suite import Entry, Suite, load_suite
from robustbench_lm.attacks.target import Attack, Target

__all__ = ["Attack", "Entry", "Suite", "Target", "load_suite"]
