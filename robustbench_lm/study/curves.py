"""Score a model as it trains, on fixed samples, for the columns of history.csv."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.data import Split, TrainingSet
from robustbench_lm.evaluation.context import device_of, eval_mode
from robustbench_lm.evaluation.measures import predict
from robustbench_lm.study.specs import Training
from robustbench_lm.threat import NORMS, Threat
from robustbench_lm.training.loop import INTERVALS, interval_ends

#: How many training examples are scored without an attack.
CURVE_SAMPLE = 256
#: The attack's steps, as shares of eps.
_STEP_SIZES = (1.0, 0.7, 0.5, 0.35, 0.25)
#: The attack's passes over an example, and their share of those of an adversarial training.
PASSES, _SHARE = len(_STEP_SIZES) + 0.5, 0.04
#: A short training is attacked less often, and not on fewer examples, since the score may select a checkpoint.
_LEAST_EXAMPLES, _MOST_EXAMPLES, _LEAST_TIMES = 128, 1024, 4


def accuracy_curves(given: TrainingSet, batch_size: int) -> Callable[[nn.Module], dict[str, float]]:
    """Make the function that scores the training examples, and how far their wrong labels are learnt."""
    order = given.train.sample(None)
    wrong = (given.train.y != given.true_labels)[order]
    # The sample gets more of the rightly or the wrongly labelled examples, if it has too few.
    rank = wrong.cumsum(0).where(wrong, (~wrong).cumsum(0))
    chosen = (torch.arange(len(order)) < CURVE_SAMPLE) | (rank <= CURVE_SAMPLE // 2)
    sample, true, wrong = given.train.take(order[chosen]), given.true_labels[order[chosen]], wrong[chosen]

    def curves(model: nn.Module) -> dict[str, float]:
        predicted = predict(model, sample, batch_size)
        hits = {
            "train_accuracy": (predicted == sample.y)[:CURVE_SAMPLE],
            "right_label_accuracy": (predicted == sample.y)[~wrong],
            "wrong_label_accuracy": (predicted == sample.y)[wrong],
            "wrong_label_corrected": (predicted == true)[wrong],
        }
        return {name: int(found.sum()) / len(found) for name, found in hits.items() if len(found)}

    return curves


@dataclass(frozen=True)
class RobustCurves:
    """Under which threat, after which steps and on how many examples a training's robust accuracy is taken.

    The training examples are half as many as the validation `examples`.
    """

    threat: Threat
    steps: tuple[int, ...]
    examples: int
    selects: bool

    @classmethod
    def of(cls, training: Training) -> Self | None:
        """Take the threat that selects the checkpoint, or else the loss's own. None if there is neither."""
        settings, selecting = training.loss.settings, training.selection and training.selection.threat
        adversarial = settings.get("norm") in NORMS and isinstance(settings.get("eps"), int | float)
        if not (selecting or adversarial):
            return None
        threat = selecting or Threat(
            settings["norm"], settings["eps"], constraints=training.data.load().constraints
        )
        # An update costs half as much again as an attack's step. Other losses get the budget of PGD training.
        attack_steps = settings.get("steps", 1) if adversarial else 7
        passes = 1.5 + (attack_steps if isinstance(attack_steps, int) else 1)
        seen = training.steps * min(training.settings.batch_size, training.regime.train_size)
        affordable = int(_SHARE * seen * passes / PASSES / 1.5)
        examples = min(max(affordable // INTERVALS, _LEAST_EXAMPLES), _MOST_EXAMPLES)
        ends = interval_ends(training.steps)
        times = min(max(affordable // examples, _LEAST_TIMES), len(ends))
        steps = tuple(ends[len(ends) * time // times - 1] for time in range(1, times + 1))
        return cls(threat, steps, examples, bool(selecting))

    def scorer(self, given: TrainingSet, batch_size: int) -> Callable[[nn.Module, int], dict[str, float]]:
        """Make the function that gives the history's columns for the model after a step."""
        samples = {"train_robust_accuracy": given.train.take(given.train.sample(self.examples // 2))}
        if given.validation:
            samples["robust_accuracy"] = given.validation.take(given.validation.sample(self.examples))

        def columns(model: nn.Module, step: int) -> dict[str, float]:
            if step not in self.steps:
                return {}
            row = {
                name: robust_accuracy(model, data, self.threat, batch_size) for name, data in samples.items()
            }
            return (
                row | {"validation_score": row["robust_accuracy"]}
                if self.selects and given.validation
                else row
            )

        return columns


def robust_accuracy(model: nn.Module, data: Split, threat: Threat, batch_size: int) -> float:
    """The accuracy under a few steps of PGD on the logit margin. A full attack leaves some points less."""
    device, robust = device_of(model, data.y.device), 0
    with eval_mode(model):
        for rows in torch.arange(len(data)).split(batch_size):
            robust += _survivors(model, data.inputs(rows).to(device), data.y[rows].to(device), threat)
    return robust / len(data)


def _survivors(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> int:
    """How many examples the attack fails on. Each is left as soon as it is misclassified."""
    point = x
    for size in _STEP_SIZES:
        # Steps smaller than a whole number add up in `point`, and the model sees the nearest valid row.
        valid = (threat.confine(point, x) if threat.discrete else point).detach().requires_grad_()
        margins = logit_margin(model(valid.clone()), y)
        if not (right := margins > 0).any():
            return 0
        # The second term gives a model that rounds its inputs a gradient of zero, in place of an error.
        (gradient,) = torch.autograd.grad(margins.sum() + 0 * valid.sum(), valid)
        x, y, point, gradient = x[right], y[right], point[right], gradient[right].nan_to_num()
        point = threat.project(point - size * threat.eps * threat.norm.steepest(gradient), x)
    with torch.no_grad():
        return int((logit_margin(model(threat.confine(point, x)), y) > 0).sum())
