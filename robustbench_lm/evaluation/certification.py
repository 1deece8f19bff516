"""Choose what can prove radii within which a model's prediction cannot change, and hold it to the attacks."""

import typing
from collections.abc import Callable

from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.errors import EvaluationError
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.evaluation.smoothing import SmoothingCertifier
from robustbench_lm.evaluation.solved import ExactCertifier
from robustbench_lm.evaluation.traced import TracedCertifier
from robustbench_lm.models.adapters import predictor_of


class Certifier(typing.Protocol):
    """Proves radii [N] in each norm for one block of examples at a time, or gives none and says why in `findings`."""

    #: Whether it decides every example, given the time. Attacks then get only what it leaves.
    complete: bool
    #: Whether it decides a whole block at once, in about the time of one example.
    in_closed_form: bool
    findings: list[AuditWarning]
    #: By norm, the examples [N] of the latest block whose margins it found, up to rounding. Empty unless `complete`.
    known: dict[str, Tensor]

    def before_attacks(self, referee: Referee, advance: Callable[[float], None]) -> dict[str, Tensor]:
        """The first radii. It may give the referee points, and tell `advance` of each share of its work."""

    def after_attacks(self, referee: Referee, lower: dict[str, Tensor]) -> dict[str, Tensor]:
        """The final radii."""


def find_certifier(model: Target, x: Tensor, protocol: Protocol, shrink: int = 1) -> Certifier | None:
    """An estimator is always solved if it can be, since that is faster than attacking it. Bounds are asked for."""
    if not protocol.norms:
        return None
    if model.description.random:
        return (
            SmoothingCertifier(model, protocol, protocol.smooth)
            if protocol.smooth and protocol.certify
            else None
        )
    predictor = predictor_of(model.model)
    if predictor and hasattr(predictor.owner, "predict"):
        exact = ExactCertifier(model, predictor, protocol)
        # Why there is no proof is of interest on a table, or if one was asked for.
        return exact if exact.complete or protocol.certify or x.ndim == 2 else None
    return TracedCertifier(model, x, protocol, shrink) if protocol.certify else None


def is_linear(model: Target, protocol: Protocol) -> bool:
    """Whether the model is an estimator whose scores can be read as a sum over its columns."""
    predictor = None if model.description.random else predictor_of(model.model)
    return bool(predictor and ExactCertifier(model, predictor, protocol).in_closed_form)


def check_bracket(lower: Tensor, upper: Tensor, norm: str) -> None:
    crossed = ~(lower <= upper)
    if crossed.any():
        raise EvaluationError(
            f"bounds cross: the {norm} radius {lower[crossed][0]:.9g} was proved safe, and an attack succeeded "
            f"at {upper[crossed][0]:.9g}. Either the model does not always run the operations that were "
            "read from it, or this is a bug in robustbench-lm. There is no score."
        )
