"""From a config to the trainings and trials that it asks for."""

from robustbench_lm.plan.groups import Group
from robustbench_lm.plan.planning import Plan, make_plan
from robustbench_lm.plan.tuning import choose, tuning_rows

__all__ = ["Group", "Plan", "choose", "make_plan", "tuning_rows"]
