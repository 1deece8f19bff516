"""Warnings that a robustness result is too good (after Carlini et al. 2019 and Athalye et al. 2018)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.gradient_check import TRUSTED
from robustbench_lm.errors import EvaluationError
from robustbench_lm.stats import near_chance, quantile, share_interval
from robustbench_lm.threat import LINF, format_eps, threat_and_norm
from robustbench_lm.warning_codes import doubts_worst_case

#: Counts for a threat and level; with the level None, for the threat; with both None, for the model.
Evidence = dict[tuple[str | None, float | None], Counter[str]]

# A warning is raised when the share of examples that show it is above its limit with 95% confidence.
MASKED = 0.10
DEAD = 0.10
ONE_STEP = 0.02
BLACK_BOX = 0.01
UNCONVERGED = 0.01
UNTRANSFERRED = 0.01
UNLIMITED = 0.05
CLOSE_VOTES = 0.03
ONE_CLASS = 0.98
#: The share of examples that a solver may leave open, before the worst case is in doubt.
UNDECIDED = 0.01
NOT_CERTIFIED, NO_EXACT_STEP = "not-certified", "no-exact-step"


@dataclass(frozen=True)
class AuditWarning:
    """A warning code, `sign`, and its explanation. `threat` and `eps` say which metrics it affects; None means all.

    `norm` repeats a threat that is a norm.
    """

    sign: str
    message: str
    norm: str | None = None
    eps: float | None = None
    threat: str | None = None

    def __post_init__(self) -> None:
        vars(self).update(threat_and_norm(self.threat or self.norm))

    @property
    def doubts_worst_case(self) -> bool:
        """Whether the worst case itself may be too high, and not only what the textbook attacks leave."""
        return doubts_worst_case(self.sign)

    def __str__(self) -> str:
        return f"{self.sign}: {self.message}"


def _clearly_above(hits: int, total: int, limit: float) -> bool:
    return share_interval(hits, total, alpha=0.1).low > limit


def _agreement(counts: Counter[str]) -> float:
    """The mean cosine between the gradients and finite differences, which `counts` holds in thousandths."""
    return counts["agreement"] / 1000 / counts["tested"] if counts["tested"] else 1.0


def distrusts_gradients(counts: Counter[str], examples: int) -> bool:
    """Whether to run the escalation attacks. They cost only time, so this takes less evidence than a warning."""
    return (
        counts["black_box"] + counts["recheck"] + counts["untransferred"] > max(1, examples * BLACK_BOX / 2)
        or _agreement(counts) < TRUSTED
    )


def _audit_gradients(at: str, norm: str, eps: float | None, counts: Counter[str]) -> Iterator[AuditWarning]:
    if _agreement(counts) < TRUSTED:
        message = (
            f"{at}, no gradient that could be taken predicts how the model's outputs change (cosine "
            f"{_agreement(counts):.2f} with finite differences). "
            "The result rests on black-box attacks, and may be too high."
        )
        yield AuditWarning("unreliable-gradients", message, norm, eps)


def black_box(
    warnings: list[AuditWarning], threats: Sequence[str | None], *, on_table: bool
) -> list[AuditWarning]:
    """Say that a model has no gradients at all, in place of the warnings that only follow from that.

    A network is seldom like a model of tables, and the search among rows does better than its gradients.
    """
    message = (
        "The model gives no gradients, so this is a black-box figure: it rests on attacks that only query the model, "
        "and may be too high."
    )
    if not on_table:
        message += " Lend it the gradients of a similar network with --surrogate (surrogate=)."
    implied = {"unreliable-gradients", "black-box-beats-white-box", "probability-output"}
    said = [
        AuditWarning("black-box", f"Under {threat}: {message}" if threat else message, threat)
        for threat in threats
    ]
    return said + [found for found in warnings if found.sign not in implied]


def audit_search(threat: str, level: float, counts: Counter[str]) -> Iterator[AuditWarning]:
    """Yield the warnings on the attack of a threat that is no norm."""
    return _audit_gradients(f"At {threat} {format_eps(level)}", threat, level, counts)


def audit_votes(threat: str, level: float, counts: Counter[str], examples: int) -> Iterator[AuditWarning]:
    if _clearly_above(counts["close"], examples, CLOSE_VOTES):
        message = (
            f"At {threat} {format_eps(level)}, {counts['close']} of {examples} examples have a point on which the "
            "model's draws are split about evenly. They count as robust, although a vote there can go either way."
        )
        yield AuditWarning("close-votes", message, threat, level)


def audit_random(
    single: float, first: int, most: int, sigma: float | None, *, certify: bool
) -> Iterator[AuditWarning]:
    """Say that the figures are those of a vote. `single` is the accuracy of one draw."""
    cause = f"smoothed with Gaussian noise of deviation {sigma:g}" if sigma else "random at inference"
    yield AuditWarning(
        "random-model",
        f"The model is {cause}, so it is scored by its majority vote: of {first} draws, and up to {most:,} where "
        f"that is close. A single draw is {single:.1%} accurate without any attack.",
    )
    if certify and not sigma:
        yield AuditWarning(
            NOT_CERTIFIED, "Not certified: the model is random. Smoothing it would give a certificate."
        )


def audit_solver(
    norm: str, eps: float | None, lower: Tensor, upper: Tensor, counts: Counter[str]
) -> Iterator[AuditWarning]:
    """Give the bracket where a solver has left examples open: at a budget, or with `eps` None in their margins."""
    stopped = counts["stopped"]
    if eps is None:
        left, what = stopped, f"For the {norm} margins"
        bracket = f"The median lies between {quantile(lower, 0.5):.4g} and {quantile(upper, 0.5):.4g}."
    else:
        left, what = int(((lower <= eps) & (upper > eps)).sum()), f"At {norm} {format_eps(eps)}"
        least, most = ((radii > eps).double().mean() for radii in (lower, upper))
        bracket = f"The robust accuracy lies between {least:.1%} and {most:.1%}."
    if left:
        longer = "A longer time limit may decide them: --exact SECONDS (exact_seconds=)."
        cause = longer if stopped else "They lie within the model's rounding of that eps."
        message = f"{what}, the solver left {left} of {len(lower)} examples open. {bracket} {cause}"
        yield AuditWarning(
            "solver-stopped" if stopped > UNDECIDED * len(lower) else "undecided", message, norm, eps
        )


def audit_suite(norm: str, counts: Counter[str], *, wrapped: bool) -> Iterator[AuditWarning]:
    """Yield a warning for a suite of textbook attacks alone, if the model is of a kind that fools them."""
    if wrapped or _clearly_above(counts["dead_textbook"], counts["gradients"], DEAD):
        message = (
            f"The suite has only textbook attacks in {norm}, which this model or its columns can fool. "
            "Add the suite `standard` or `fast`."
        )
        yield AuditWarning("weak-suite", message, norm)


def _audit_collapse(prediction: Tensor, y: Tensor, classes: int) -> Iterator[AuditWarning]:
    """Warn of a model that is no better than a guess. Balanced accuracy decides, since a class may be rare."""
    examples, sizes = len(y), y.bincount()
    balanced = (y.bincount((prediction == y).double()) / sizes).nanmean().item()
    commonest, others = int(prediction.bincount().max()), examples - int(sizes.max())
    # Missing one or two rare cases is no evidence.
    telling = examples >= 10 and others > min(2, (1 - ONE_CLASS) * examples)
    if telling and commonest >= ONE_CLASS * examples and near_chance(balanced, len(y.unique())):
        yield AuditWarning("collapsed", f"The model gives one class to {commonest} of {examples} examples.")
    elif telling and examples >= 50 and share_interval(balanced * examples, examples).low <= 1 / classes:
        yield AuditWarning(
            "collapsed",
            f"Balanced accuracy is {balanced:.1%}, and chance is {1 / classes:.1%}. Check the input "
            "normalisation, and that the labels follow the order of the model's outputs.",
        )


def audit_model(
    prediction: Tensor, y: Tensor, classes: int, counts: Counter[str], squashed: bool
) -> Iterator[AuditWarning]:
    yield from _audit_collapse(prediction, y, classes)
    if counts["unstable"]:
        message = (
            f"{counts['unstable']} adversarial examples did not hold in another batch, and do not count."
        )
        yield AuditWarning("unstable-predictions", message)
    if squashed:
        yield AuditWarning(
            "probability-output",
            "The model ends in a softmax, log-softmax or sigmoid. Textbook attacks expect logits and may be "
            "weakened; the worst case attacks the logits beneath.",
        )
    if _clearly_above(counts["dead_textbook"], counts["gradients"], DEAD):
        yield AuditWarning(
            "zero-gradients",
            f"The cross-entropy's gradient is zero or not finite on {counts['dead_textbook']} of "
            f"{counts['gradients']} examples tried, so textbook attacks cannot move them.",
        )


def audit_norm(norm: str, counts: Counter[str]) -> Iterator[AuditWarning]:
    if counts["invalid"] and counts["invalid"] == counts["claims"]:
        raise EvaluationError(f"every {norm} attack returned NaN or infinite points, so there is no score")
    if counts["invalid"]:
        message = (
            f"{counts['invalid']} points from {norm} attacks were NaN or infinite, and count as failures."
        )
        yield AuditWarning("invalid-points", message, norm)
    yield from _audit_gradients(f"For the {norm} margins", norm, None, counts)
    if _clearly_above(counts["unlimited_left"], counts["unlimited"], UNLIMITED):
        yield AuditWarning(
            "unlimited-budget",
            f"With no limit on the {norm} budget, {counts['unlimited_left']} of {counts['unlimited']} examples "
            "tried stayed unbroken, so the attacks are failing on this model.",
            norm,
        )


def audit_threat(
    norm: str, eps: float, robust: Tensor, alone: dict[str, Tensor], counts: Counter[str]
) -> Iterator[AuditWarning]:
    """Yield the warnings at one budget. `robust` [N] is the worst case, and `alone` each compared attack's."""
    examples, at = len(robust), f"At {norm} {format_eps(eps)}"

    def shows(hits: int | Tensor, limit: float) -> bool:
        return _clearly_above(int(hits), examples, limit)

    if "pgd" in alone and shows((alone["pgd"] & ~robust).sum(), MASKED):
        left, truth = alone["pgd"].float().mean(), robust.float().mean()
        message = f"{at}, PGD leaves {left:.1%} accuracy and the worst case {truth:.1%}: PGD alone would overstate it."
        yield AuditWarning("masked-gradients", message, norm, eps)
    if {"fgsm", "pgd"} <= set(alone) and shows(only := (alone["pgd"] & ~alone["fgsm"]).sum(), ONE_STEP):
        message = f"{at}, one FGSM step breaks {int(only)} of {examples} examples that PGD's many steps miss."
        yield AuditWarning("one-step-beats-many", message, norm, eps)
    untrue = list(_audit_gradients(at, norm, eps, counts))
    yield from untrue
    if not untrue and shows(counts["untransferred"], UNTRANSFERRED):
        message = (
            f"{at}, {counts['untransferred']} of {examples} examples break on the surrogate and not on the model. "
            "The two differ, so the surrogate's gradients may miss the model's own weak points."
        )
        yield AuditWarning("unreliable-gradients", message, norm, eps)
    if shows(counts["black_box"], BLACK_BOX):
        message = (
            f"{at}, {counts['black_box']} of {examples} examples fell only to attacks that do not use the "
            "model's gradients, so more may be breakable."
        )
        yield AuditWarning("black-box-beats-white-box", message, norm, eps)
    if shows(counts["recheck"], UNCONVERGED):
        message = (
            f"{at}, longer runs broke {counts['recheck']} more of {examples} examples, so more may follow."
        )
        yield AuditWarning("not-converged", message, norm, eps)


def check_gradients(model: Target, x: Tensor, y: Tensor) -> dict[str, int]:
    """Count, in one batch, the examples on which the cross-entropy's gradient is zero or not finite."""
    x = x.detach().requires_grad_()
    loss = F.cross_entropy(model(x), y, reduction="sum")
    size = LINF.length(torch.autograd.grad(loss, x, materialize_grads=True)[0])
    return {"gradients": len(x), "dead_textbook": int((~size.isfinite() | (size == 0)).sum())}
