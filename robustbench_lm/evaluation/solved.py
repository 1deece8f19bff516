"""The certifier for linear models and sums of trees, whose margins can be known exactly."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.errors import BenchError, describe, is_out_of_memory
from robustbench_lm.evaluation.audit import NOT_CERTIFIED, AuditWarning
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.exact import (
    LEEWAY,
    Columns,
    Linear,
    Question,
    Solver,
    UnreadableError,
    read_model,
    solver_for,
)
from robustbench_lm.models.adapters import Predictor
from robustbench_lm.threat import LINF, get_norm

#: The solver's time for one example at one eps, or for its margin, unless the protocol gives another.
SECONDS = 10.0
#: The relative width of a bracket that the solvers' tolerances may leave.
_PRECISION = 1e-4


class ExactCertifier:
    """Finds each example's closest misclassified point, for the referee to judge, and proves that none is closer."""

    def __init__(self, model: Target, predictor: Predictor, protocol: Protocol) -> None:
        self.model, self.predictor, self.protocol = model, predictor, protocol
        self.known: dict[str, Tensor] = {}
        self.complete, self.in_closed_form, self.findings = True, False, list[AuditWarning]()
        try:
            if predictor.decide is None and predictor.threshold is None:
                raise UnreadableError("it is not an estimator's `predict` that decides")
            self.read = read_model(predictor.owner, predictor.threshold)
            self.in_closed_form = type(self.read.form) is Linear
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Leave the model to the attacks. Another release of its library may fail to be read in any way."""
        if isinstance(error, BenchError) or is_out_of_memory(error):
            raise error
        reason = error if isinstance(error, UnreadableError) else f"it could not be read ({describe(error)})"
        self.known.clear()
        self.complete, self.findings = False, [AuditWarning(NOT_CERTIFIED, f"Not certified: {reason}.")]

    def before_attacks(self, referee: Referee, advance: Callable[[float], None]) -> dict[str, Tensor]:
        if not self.complete:
            return {}
        try:
            solver = solver_for(Columns(self.predictor, self.read, referee.x, self.protocol.threat(LINF)))
            points, classes = solver.clear_cases()
            if (self._predict(points, referee) != classes).any():
                raise UnreadableError("its scores, as they were read, do not give its predictions")
        except Exception as error:
            self._give_up(error)
            return {}
        share = 1 / max(1, int(referee.correct.sum()) * len(referee.norms))
        try:
            return {
                norm: self._solve(solver, referee, norm, lambda rows: advance(share * rows))
                for norm in referee.norms
            }
        except UnreadableError as error:
            self._give_up(error)
            return {}

    def after_attacks(self, referee: Referee, lower: dict[str, Tensor]) -> dict[str, Tensor]:
        return lower

    def _predict(self, points: np.ndarray, referee: Referee) -> np.ndarray:
        if not len(points):
            return np.zeros(0, int)
        return self.model.scores(_like(referee.x, points)).argmax(1).cpu().numpy()

    def _solve(self, solver: Solver, referee: Referee, norm: str, advance: Callable[[float], None]) -> Tensor:
        protocol, rows, lower = (
            self.protocol,
            referee.correct.nonzero()[:, 0],
            torch.zeros_like(referee.distance[norm]),
        )
        budgets = protocol.threats.get(norm, ())
        self.known[norm] = ~referee.correct
        if not len(rows):
            return lower
        question = Question(
            rows.cpu().numpy(),
            referee.y.cpu().numpy(),
            get_norm(norm),
            budgets,
            norm in protocol.margins,
            protocol.exact_seconds or SECONDS,
            lambda points: self._predict(points, referee),
            advance,
        )
        answer = solver.solve(question)
        x, points = referee.x[rows], _like(referee.x, answer.points)
        if (moved := (points != x).flatten(1).any(1)).any():
            referee.judge(rows[moved], points[moved], protocol.threat(norm))
        # The boundary may lie up to one float32 step before the first coordinate that passes it.
        size = points.abs().maximum(x.abs())
        step = get_norm(norm).length(((size.nextafter(2 * size) - size) * (points != x)).double())
        proved = lower.new_tensor(answer.lower) * (1 - LEEWAY / 2)
        lower[rows], proved = (proved - step).clamp_min(0), proved.minimum(referee.distance[norm][rows])
        reached = proved + lower.new_tensor(answer.rounding) + step
        self.known[norm][rows] = reached >= referee.distance[norm][rows] * (1 - _PRECISION) - 1e-7
        for eps in budgets:
            lower[rows] = lower[rows].maximum((proved > eps) * proved.clamp_max(eps * (1 + 1e-12) + 1e-300))
            # A point that allows for rounding may just miss a budget that is enough without.
            near = (proved <= eps) & (referee.distance[norm][rows] > eps) & moved
            if near.any():
                referee.judge(rows[near], points[near], protocol.threat(norm, eps))
        return lower


def _like(x: Tensor, points: np.ndarray) -> Tensor:
    return torch.from_numpy(points).to(x).view(-1, *x.shape[1:])
