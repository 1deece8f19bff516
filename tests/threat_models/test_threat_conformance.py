"""What holds for every registered threat, a user's included."""

import math

import pytest
import torch
from torch import nn

from robustbench_lm import InputError, ThreatModel, check, evaluate, register
from robustbench_lm.plugins import load_plugins
from robustbench_lm.registry import _components, component, components
from robustbench_lm.threat_models import Space, build_threat

OWN = '''
import torch
from robustbench_lm import ThreatModel, register

@register.threat("darken")
class Darken(ThreatModel):
    """The image may lose up to that share of its light."""

    def claims(self, level):
        return torch.linspace(0, level, 5)

    def apply(self, x, claim):
        return x * (1 - claim.view(-1, *[1] * (x.ndim - 1)))
'''
BUILT_IN = sorted(name for name, found in components("threat").items() if found.built_in)
LEVELS = {
    "linf": (0.03, 0.1),
    "l2": (0.2, 0.5),
    "rotation": (5, 25),
    "gaussian": (0.1, 0.4),
    "darken": (0.7, 0.95),
}
LEVELS |= dict.fromkeys(("corruptions", *component("threat", "corruptions").factory.members), (2, 5))
every_threat = pytest.mark.parametrize("name", [*BUILT_IN, "darken"])


def levels(name):
    return LEVELS.get(name, (1, 2))


@pytest.fixture(autouse=True)
def own_threat(tmp_path, monkeypatch):
    monkeypatch.setitem(_components, "threat", dict(_components["threat"]))
    (tmp_path / "own.py").write_text(OWN)
    load_plugins([tmp_path / "own.py"])


@every_threat
def test_the_figures_are_those_of_valid_examples_that_fool_the_model(name, net, sample):
    x, y = (part[:60] for part in sample)
    before, state = x.clone(), torch.get_rng_state()
    found = evaluate(net, x, y, threat=name, eps=levels(name), suite="fast")
    assert x.equal(before) and torch.get_rng_state().equal(state)
    assert found.threat == name and found.norm == (name if name in ("linf", "l2", "l1") else None)
    assert (found.robust[1] <= found.robust[0]).all() and (found.robust[0] <= found.correct).all()
    assert found.adversarial.min() >= 0 and found.adversarial.max() <= 1
    assert (net(found.adversarial).argmax(1) == y).equal(found.robust[1] == 1)
    assert found.adversarial[found.robust[1] == 1].equal(x[found.robust[1] == 1])
    assert found.robust_accuracy[1] < found.clean_accuracy
    assert evaluate(net, x, y, threat=name, eps=levels(name), suite="fast").robust.equal(found.robust)
    threat = build_threat(component("threat", name).resolve({}), Space(x.shape[1:]))
    if type(threat).apply is ThreatModel.apply:  # whose claims are the examples themselves
        assert (threat.size(x, found.adversarial) <= levels(name)[1]).all()


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("linf", "l2", "l1", "gaussian")])
@pytest.mark.parametrize("layout", ["channels last", "no channels", "pixel values"])
def test_the_layout_and_range_of_images_do_not_matter(name, layout, sample, fit, around):
    linear = fit(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), 30)
    x, y = (part[:30] for part in sample)
    given, back, options = {
        "channels last": (x.movedim(1, 3), lambda x: x.movedim(3, 1), {}),
        "no channels": (x[:, 0], lambda x: x[:, None], {}),
        "pixel values": (256 * x - 128, lambda x: (x + 128) / 256, {"bounds": (-128, 128)}),
    }[layout]
    found = evaluate(around(linear, back), given, y, threat=name, eps=levels(name), **options)
    assert found.robust.equal(evaluate(linear, x, y, threat=name, eps=levels(name)).robust)


@every_threat
@pytest.mark.parametrize("level", [-1, math.nan, math.inf])
def test_an_impossible_level_is_refused(name, level, net, sample):
    with pytest.raises(InputError, match="at least 0"):
        evaluate(net, *sample, threat=name, eps=level)


def test_all_of_them_reach_the_tables_the_report_and_the_gate(study, tiny, with_report):
    names = [*BUILT_IN, "darken"]
    tiny |= {"plugins": "own.py", "methods": {"plain": {"loss": "cross-entropy"}, "hinge": {}}}
    tiny["evaluate"] |= {"threats": {name: levels(name)[1] for name in names}, "transfer": False}
    run = study(tiny)
    worst = run.results.query("metric == 'robust_accuracy' and attack == 'worst_case'")
    assert set(worst["threat"]) == set(names) and set(worst["norm"].dropna()) == {"linf", "l2", "l1"}
    assert set(run.comparisons.query("attack == 'worst_case'")["threat"]) == set(names)
    for row in worst.query("threat != 'corruptions'").itertuples():
        examples = run.examples.query("threat == @row.threat and method == @row.method and seed == @row.seed")
        assert (examples["margin_upper"] > row.eps).mean() == pytest.approx(row.value)
    first = worst.query("method == 'plain' and seed == 0").set_index("threat")["value"]
    assert first["corruptions"] == pytest.approx(
        first[list(component("threat", "corruptions").factory.members)].mean()
    )
    figures = " ".join(file.name for file in (run.folder / "figures").iterdir())
    assert all(f"witnesses-{name}" in figures for name in ("rotation", "patch", "darken", "contrast"))
    assert check(run, run).passed
    for name in names:
        failed = check(run, run, floors={f"robust_accuracy:{name}:{levels(name)[1]}": 1})
        assert {f.metric.threat for f in failed.findings if f.verdict == "regression"} == {name}


@pytest.mark.parametrize(
    ("name", "level", "shape", "message"),
    [
        ("rotation", 10, (64,), "needs images"),
        ("corruptions", 3, (64,), "threat corruptions: it needs images"),
        ("patch", 9, (1, 8, 8), "from 0 to 8, not 9"),
        ("blur", 6, (1, 8, 8), "severity, a whole number from 1 to 5"),
        ("l0", 0.5, (64,), "count of columns"),
        ("shift", 8, (1, 8, 8), "from 0 to 7"),
        ("rotation", 181, (1, 8, 8), "at most 180"),
        ("rotate", 1, (1, 8, 8), "rotation"),
    ],
)
def test_a_threat_that_does_not_fit_is_refused(name, level, shape, message, net, sample):
    with pytest.raises(InputError, match=message):
        evaluate(net, sample[0].view(-1, *shape), sample[1], threat=name, eps=level)


def test_a_study_refuses_it_before_any_training(study, tiny, tmp_path):
    tiny["evaluate"]["threats"] = {"patch": 9}
    with pytest.raises(InputError, match=r"evaluate\.threats, on digits: the threat patch"):
        study(tiny)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_claim_beyond_the_level_or_the_range_does_not_count(net, sample):
    @register.threat("greedy")
    class Greedy(ThreatModel):
        def attack(self, model, x, y, level):
            return torch.full((len(x),), 100 * level)

        def apply(self, x, claim):
            return x + claim.view(-1, 1, 1, 1)

    found = evaluate(net, *sample, threat="greedy", eps=0.01)
    assert found.robust[0].equal(found.correct)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, "proposes nothing"),
        ({"claims": lambda *_: [1.0]}, "must return a tensor"),
        ({"claims": lambda *_: torch.ones(1)}, "one input per example"),
        ({"claims": lambda *_: torch.ones(1), "apply": lambda _, x, c: x / 0}, "NaN or infinite"),
        ({"claims": lambda *_: torch.ones(1), "apply": lambda _, x, c: 1 / 0}, "ZeroDivisionError"),
        ({"attack": lambda *_: None}, "one claim for each example"),
    ],
)
def test_a_faulty_threat_gives_no_figure(methods, message, net, sample):
    register.threat("faulty")(
        type("Faulty", (ThreatModel,), {"__module__": __name__, "check": lambda *_: None} | methods)
    )
    with pytest.raises(InputError, match=f"threat faulty.*{message}"):
        evaluate(net, *sample, threat="faulty", eps=1)
