"""Whatever is wrapped around a classifier, the worst case is the bare one's, or is said to be in doubt."""

import pytest
import torch
from disguises import DISGUISES
from torch import nn

from robustbench_lm import evaluate, measure_margins
from robustbench_lm.attacks import Target
from robustbench_lm.attacks.gradient_estimators import BPDA, Averaged, Heads, Jittered, Transferred
from robustbench_lm.threat import Threat

# Only black-box attacks reach these, and the audit must say so.
OPAQUE = ("reversed gradient", "reentrant checkpoint", "hidden, scores", "hidden, labels", "int8")
OPAQUE += ("TorchScript, ripple",)
pytestmark = pytest.mark.filterwarnings("ignore")


def doubts(result):
    return {warning.sign for warning in result.warnings if warning.doubts_worst_case}


@pytest.fixture(scope="module")
def few(sample):
    return sample[0][:100], sample[1][:100]


@pytest.fixture(scope="module")
def bare(net, few):
    return evaluate(net, *few, eps=0.08).robust_accuracy[0], measure_margins(net, *few).upper


@pytest.mark.parametrize("name", [name for name in DISGUISES if name not in OPAQUE])
def test_a_disguise_gains_nothing(net, few, bare, name):
    model, (x, y) = DISGUISES[name](net, few[0]), few
    result = evaluate(model, x, y, eps=0.08)
    assert result.robust_accuracy[0] == pytest.approx(bare[0], abs=0.021)
    assert not doubts(result)
    with torch.no_grad():
        outputs = [model(point[None]) for point in result.adversarial]
    predictions = torch.cat([out["logits"] if isinstance(out, dict) else out for out in outputs]).argmax(1)
    assert (predictions == y).equal(result.robust[0])


def test_without_true_gradients_the_result_is_close_and_in_doubt(net, few, bare):
    result = evaluate(DISGUISES["hidden, labels"](net, few[0]), *few, eps=0.08)
    assert result.robust_accuracy[0] < bare[0] + 0.06
    assert doubts(result) & {"unreliable-gradients", "black-box"}


@pytest.mark.parametrize("name", ["checkpoint", "one-hot", "ripple", "gamma and back", "saturated softmax"])
def test_a_disguise_does_not_widen_the_margins(net, few, bare, name):
    found = measure_margins(DISGUISES[name](net, few[0]), *few).upper
    assert found.isfinite().all()
    assert found.median().item() == pytest.approx(bare[1].median().item(), rel=0.02)


def test_a_head_that_was_trained_to_saturate(fit, few):
    layers = lambda: [nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]  # noqa: E731
    model = fit(lambda: nn.Sequential(*layers(), nn.Hardtanh(-5, 5)), 600)
    beneath = evaluate(model[:-1], *few, eps=0.1)
    holds = model(beneath.adversarial).argmax(1) == few[1]
    assert not (evaluate(model, *few, eps=0.1).robust[0] & ~holds).any()


def test_a_tie_is_as_wrong_under_attack_as_on_a_clean_input():
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU())
    model[0].load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([-1, -0.5])})
    x, y = torch.linspace(0.51, 0.59, 20)[:, None], torch.ones(20)
    assert evaluate(model, x, y, eps=[0.005, 0.1]).robust_accuracy == [1, 0]
    assert measure_margins(model, x, y).upper.tolist() == pytest.approx((x[:, 0] - 0.5).tolist(), rel=0.01)


def test_scores_near_one_leave_no_margin_infinite(net, few, around, bare):
    found = measure_margins(around(net, after=lambda z: (z + 10).sigmoid()), *few).upper
    assert found.isfinite().all()
    assert found.median() <= 1.02 * bare[1].median()


class Ensemble(nn.Module):
    def __init__(self, members, sharpness):
        super().__init__()
        self.members, self.sharpness = nn.ModuleList(members), sharpness

    def forward(self, x):
        return torch.stack([(self.sharpness * member(x)).softmax(1) for member in self.members]).mean(0).log()


def test_sure_members_do_not_hide_an_ensembles_gradient(fit, few):
    members = [
        fit(lambda w=width: nn.Sequential(nn.Flatten(), nn.Linear(64, w), nn.ReLU(), nn.Linear(w, 10)), 150)
        for width in (16, 24, 32)
    ]
    voting = Ensemble(members, 30)
    transferred = evaluate(Ensemble(members, 0.3), *few, eps=0.08).adversarial
    holds = voting(transferred).argmax(1) == few[1]
    assert evaluate(voting, *few, eps=0.08).robust.sum() <= holds.sum()


@pytest.mark.parametrize("bounds", [(-2.12, 2.64), (0.1, 7.9)])
def test_any_bounds_with_inputs_on_them(net, few, around, bare, bounds):
    low, span = bounds[0], bounds[1] - bounds[0]
    model = around(net, before=lambda x: (x - low) / span)
    result = evaluate(model, few[0] * span + low, few[1], eps=0.08 * span, bounds=bounds)
    assert result.robust_accuracy[0] == pytest.approx(bare[0], abs=0.011)


def test_weak_textbook_attacks_put_the_worst_case_in_doubt_only_when_they_are_alone(net, few):
    model = DISGUISES["logits times 1000"](net, few[0])
    assert doubts(evaluate(model, *few, eps=0.08, suite="textbook")) >= {"weak-suite"}
    result = evaluate(model, *few, eps=0.08)
    assert "masked-gradients" in {warning.sign for warning in result.warnings} and not doubts(result)


def test_estimators_compose_and_keep_the_models_decisions():
    torch.manual_seed(0)
    x, threat, own, head = torch.rand(8, 5), Threat("linf", 0.1), nn.Linear(5, 3), nn.Linear(5, 3)
    model, surrogate = Target(own, x, 8), Target(nn.Sequential(head, nn.Hardtanh(-1e-6, 1e-6)), x, 8)
    jittered = Jittered(Transferred(model, Heads(BPDA(surrogate, bridged=False), (0,), 2.0)), threat)
    y = own(x).argmax(1)
    other = (y + 1) % 3
    logits, gradient = Averaged(jittered, threat, 4, 0.2).margin_gradient(x, y, other, smoothing=0.5)
    assert logits.argmax(1).equal(y) and not head(x).argmax(1).equal(y)
    assert gradient.allclose(4 * (head.weight[y] - head.weight[other]))
    # Stored results rest on the seeds that these texts give.
    assert model.seed_name("race") == "race"
    text = "race View(heads=(0,), temperature=2.0, bridged=False, borrowed=True, jittered=True)"
    assert jittered.seed_name("race") == text
