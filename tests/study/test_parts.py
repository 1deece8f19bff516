"""A study that asks for more does only the new work."""

from collections import Counter
from pathlib import Path

import pytest

from robustbench_lm import check
from robustbench_lm.registry import _components
from robustbench_lm.store import Store

PLUGIN = """
import torch
from robustbench_lm import ThreatModel, register

def note(text):
    with open("calls.log", "a") as log:
        print(text, file=log)

def attack_named(name, sign):
    def attack(model, x, y, *, threat):
        if len(x) > 2:
            note(f"{name} {threat.eps:g}")
        return x + sign * threat.eps
    return attack

@register.attack("lighten")
def lighten():
    return attack_named("lighten", 1)

@register.attack("darken")
def darken():
    return attack_named("darken", -1)

def metric_named(name):
    def metric(y):
        if len(y) > 20:
            note(name)
        return 1.0
    return metric

@register.metric("one")
def one():
    return metric_named("one")

@register.metric("two")
def two():
    return metric_named("two")

@register.threat("fade")
class Fade(ThreatModel):
    def claims(self, level):
        return torch.tensor([level], dtype=torch.float64)

    def apply(self, x, claim):
        if len(x) > 2:
            note(f"fade {claim[0]:g}")
        return x * (1 - claim.view(-1, 1, 1, 1))
"""


@pytest.fixture
def asked(study, tiny, tmp_path, monkeypatch):
    """Run the study with other settings under `evaluate`. Gives the run, and the calls that it made."""
    for kind in ("attack", "metric", "threat"):
        monkeypatch.setitem(_components, kind, dict(_components[kind]))
    (tmp_path / "own.py").write_text(PLUGIN)
    tiny |= {"plugins": "own.py", "methods": ["cross-entropy"], "seeds": 0}
    tiny["evaluate"] |= {"suite": ["lighten"], "metrics": ["one"], "transfer": False, "examples": 100}

    def asked(store="store", **changes):
        Path("calls.log").write_text("")
        tiny["evaluate"] |= changes
        return study(tiny, store=store), Counter(Path("calls.log").read_text().splitlines())

    return asked


def figures(run):
    found = run.results.query("metric != 'train_seconds'")
    return found.set_index(["metric", "attack", "threat", "eps"])["value"].sort_index()


def test_only_the_new_work_is_done_and_the_figures_are_those_of_a_new_store(asked):
    assert set(asked(threats={"linf": 0.3})[1]) == {"lighten 0.3", "lighten 1", "one"}
    assert asked(metrics=["one", "two"])[1] == {"two": 1}
    assert asked(threats={"linf": [0.2, 0.3]})[1] == {"lighten 0.2": 1}
    assert asked(suite=["lighten", "darken"])[1] == {"darken 0.2": 1, "darken 0.3": 1}
    assert asked(threats={"linf": [0.2, 0.3], "fade": 0.9})[1] == {"fade 0.9": 1}
    grown, calls = asked(threats={"linf": [0.2, 0.3], "fade": [0.8, 0.9]})
    assert calls == {"fade 0.8": 1} and "went on from stored ones" in grown.manifest.notes[-1]
    fresh = asked(store="other")[0]
    assert figures(grown).equals(figures(fresh)) and grown.examples.equals(fresh.examples)
    assert grown.samples[0].arrays.keys() == fresh.samples[0].arrays.keys()
    assert all(
        (array == fresh.samples[0].arrays[name]).all() for name, array in grown.samples[0].arrays.items()
    )
    assert check(grown, fresh, strict=True).passed


def test_what_is_no_longer_asked_for_leaves_no_trace(asked):
    both = figures(asked(suite=["lighten", "darken"], threats={"linf": 0.5})[0])
    alone = figures(asked(suite=["lighten"])[0])
    worst = "robust_accuracy", "worst_case", "linf", 0.5
    assert alone[worst] > both[worst] and alone.equals(figures(asked(store="other")[0]))


def test_an_edited_plug_in_is_run_again(asked, tmp_path):
    asked(threats={"linf": 0.3})
    (tmp_path / "own.py").write_text(PLUGIN.replace("sign * threat", "0.5 * sign * threat"))
    assert asked(threats={"linf": [0.2, 0.3]})[1].keys() >= {"lighten 0.2", "lighten 0.3", "one"}


def test_a_stronger_suite_goes_on_from_a_weaker_one(asked):
    before = asked(suite="fgsm", threats={"linf": 0.1}, margins=[])[0]
    grown = asked(suite="standard", threats={"linf": [0.05, 0.1], "l2": 0.5}, margins=["l2"])[0]
    fresh = asked(store="other")[0]
    fgsm = "robust_accuracy", "fgsm", "linf", 0.1
    assert figures(grown)[fgsm] == figures(before)[fgsm]
    assert figures(grown).tolist() == pytest.approx(figures(fresh).tolist(), abs=0.011)


def test_a_record_holds_its_spec_and_pruning_keeps_its_parts(asked, tiny, saved, run_bench):
    asked(threats={"linf": 0.3})
    store = Store.open("store")
    (trained,), (measured,) = (
        [store.metadata(kind, file.stem) for file in (store.root / kind).iterdir()]
        for kind in ("trainings", "evaluations")
    )
    assert trained["spec"]["loss"]["name"] == "cross-entropy"
    assert measured["spec"]["measurement"]["protocol"]["threats"] == {"linf": [0.3]}
    assert run_bench("store", "prune", "--store", "store", "--keep", saved(tiny), "--yes").exit_code == 0
    assert asked(threats={"linf": [0.2, 0.3]})[1] == {"lighten 0.2": 1}
