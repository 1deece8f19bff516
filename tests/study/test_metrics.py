"""Registered metrics: worked values, what they may see, and that none changes another."""

import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.metrics import recall_score

from robustbench_lm import register
from robustbench_lm.data import Split
from robustbench_lm.evaluation.metrics import Attacked, Metrics
from robustbench_lm.registry import component


def computed(name, logits, y, attacked=None, **settings):
    metrics = Metrics(torch.nn.Identity, y.device, Split(logits, y), {}, attacked)
    return metrics.compute(component("metric", name).resolve(settings))


def test_the_worst_class_and_the_union_on_a_worked_example():
    y = torch.tensor([0, 0, 0, 0, 2, 2])  # the class 1 has no test example
    logits = torch.eye(3)[[0, 0, 0, 1, 2, 2]]
    distance = {"linf": [0.3, 0.3, 0.3, 0, 0.2, 0.3], "l2": [2, 2, 0.5, 0, 2, 0.5]}
    distance = {norm: torch.tensor(values, dtype=torch.float64) for norm, values in distance.items()}
    attacked = Attacked(Split(logits, y), distance, {"linf": (0.1, 0.2), "l2": (1,)})
    found = computed("worst_class_accuracy", logits, y, attacked)
    assert [(row.get("eps"), row["value"], row["n"]) for row in found] == [
        (None, 0.75, 4),
        (0.1, 0.75, 4),
        (0.2, 0.5, 2),
        (1, 0.5, 4),
    ]
    assert computed("union_accuracy", logits, y, attacked) == [
        {"attack": "worst_case", "value": 1 / 3, "n": 6}
    ]
    assert computed("union_accuracy", logits, y) == []


def test_the_calibration_error_is_that_of_scikit_learns_curve():
    random = torch.Generator().manual_seed(0)
    logits = torch.rand(500, 4, generator=random).pow(3) * 6
    y = (logits / 2).softmax(1).multinomial(1, generator=random)[:, 0]
    confidence, predicted = logits.double().softmax(1).max(1)
    right, sure = calibration_curve(predicted == y, confidence, n_bins=15)
    sizes = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    metric = component("metric", "calibration_error").resolve({}).build()
    assert metric(logits, y) == pytest.approx(np.average(abs(right - sure), weights=sizes[sizes > 0]))
    # Wholly sure, and right once in four times.
    assert metric(torch.tensor([[1e4, 0]] * 4), torch.tensor([0, 1, 1, 1])) == 0.75


@register.metric("adapted_accuracy")
def adapted_accuracy():
    def metric(model, x, y):
        optimizer = torch.optim.SGD(model.requires_grad_().train().parameters(), 5.0)
        model(x.add_(torch.rand_like(x))).softmax(1).amax(1).log().mean().neg().backward()
        optimizer.step()
        return model(x).argmax(1) == y

    return metric


@register.metric("shaken_accuracy")
def shaken_accuracy():
    return lambda model, x, y: model(x + 0.3 * torch.randn_like(x)).argmax(1) == y


@register.metric("odd_accuracy")
def odd_accuracy():
    return lambda robust, y: robust[y % 2 == 1]


@register.metric("mean_distance")
def mean_distance():
    return lambda margin_upper, logits, y: margin_upper["linf"].clamp_(max=1)[logits.argmax(1) == y]


def test_a_metric_changes_nothing_else_and_can_see_the_attacks(study, tiny):
    def run(*metrics):
        evaluate = tiny["evaluate"] | {"metrics": metrics, "examples": 100, "transfer": False}
        return study(tiny | {"methods": "hinge", "seeds": 0, "evaluate": evaluate})

    others = ("shaken_accuracy", "odd_accuracy", "worst_class_accuracy", "calibration_error", "mean_distance")
    first, last = run("adapted_accuracy", *others), run(*reversed(others), "adapted_accuracy")
    values = [found.results.sort_values("metric", kind="stable").value.tolist() for found in (first, last)]
    assert values[0] == values[1] and first.examples.equals(run().examples)
    clean = first.results.query("attack.isna()").set_index("metric").value
    assert clean["adapted_accuracy"] < clean["clean_accuracy"] - 0.2
    attacked, examples = (
        first.results.query("attack == 'worst_case'").set_index("metric").value,
        first.examples,
    )
    labels, robust = examples.label.to_numpy(int), (examples.margin_upper > 0.1).to_numpy()
    assert attacked["odd_accuracy"] == pytest.approx(robust[labels % 2 == 1].mean())
    assert (
        attacked["worst_class_accuracy"] == recall_score(labels, (labels + ~robust) % 10, average=None).min()
    )
    assert attacked["mean_distance"] == pytest.approx(
        examples.query("margin_upper > 0").margin_upper.clip(upper=1).mean()
    )
