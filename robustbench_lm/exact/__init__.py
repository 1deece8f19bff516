"""Find the closest misclassified point for a linear model or a sum of trees, and prove that none is closer."""

from robustbench_lm.exact.columns import Columns
from robustbench_lm.exact.estimators import Model, read_model
from robustbench_lm.exact.forms import Linear, OneVsOne, Trees, UnreadableError
from robustbench_lm.exact.linear import LinearSolver
from robustbench_lm.exact.one_vs_one import OneVsOneSolver
from robustbench_lm.exact.question import LEEWAY, Question, Solver
from robustbench_lm.exact.trees import TreeSolver


def solver_for(columns: Columns) -> Solver:
    """The solver for those rows of their model, or `UnreadableError`."""
    form = columns.model.form
    if isinstance(form, Trees):
        return TreeSolver(form, columns)
    if isinstance(form, OneVsOne):
        return OneVsOneSolver(form, columns)
    assert isinstance(form, Linear)
    return LinearSolver(form, columns)
