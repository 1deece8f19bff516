"""Entries with the role follow-up add to what the others found, and change none of it."""

from itertools import pairwise

import pytest

from robustbench_lm import evaluate
from robustbench_lm.attacks import load_suite
from robustbench_lm.data import Split
from robustbench_lm.evaluation import Protocol, measure_model

THREATS = {"linf": (0.06, 0.1), "l2": (0.3, 0.5)}
# Its result depends on the random start, and so on which examples it is given.
WEAK = "first: {attack: pgd, role: cascade, steps: 1, step_size: 0.6}"


@pytest.fixture
def measure(net, sample, tmp_path):
    def measure(*entries):
        (tmp_path / "suite.yaml").write_text(f"attacks: {{{', '.join(entries)}}}")
        return measure_model(net, Split(*sample), Protocol(load_suite(tmp_path / "suite.yaml"), THREATS))

    return measure


def test_a_follow_up_keeps_every_break_at_every_budget(measure):
    entries = [WEAK, "second: {attack: pgd, role: follow-up, steps: 2}", "race: {role: follow-up}"]
    first, second, third = (measure(*entries[:count]).distance for count in (1, 2, 3))
    for norm, grid in THREATS.items():
        assert (third[norm] <= second[norm]).all()
        assert (second[norm] <= first[norm]).all()
        assert all((third[norm] <= eps).sum() > (first[norm] <= eps).sum() for eps in grid)


@pytest.mark.parametrize(
    ("attack", "signs"), [("race", set()), ("patch-search, queries: 300", {"black-box-beats-white-box"})]
)
def test_only_a_gradient_free_follow_up_casts_doubt(measure, attack, signs):
    found = measure(WEAK, f"last: {{role: follow-up, attack: {attack}}}")
    assert {warning.sign for warning in found.warnings} - {"unlimited-budget"} == signs


@pytest.mark.parametrize(
    ("before", "runs"),
    [("race: {role: recheck}", False), ("patch-search: {role: cascade, queries: 300}", True)],
)
def test_a_last_resort_runs_only_after_gradients_are_beaten(measure, before, runs):
    found = measure(WEAK, before, "last: {attack: patch-search, role: last-resort, queries: 2}")
    assert ("last" in found.attacks_run) == runs


@pytest.mark.parametrize("seed", [0, 1])
def test_each_shipped_suite_breaks_all_that_a_cheaper_one_does(net, sample, seed):
    data, threats = Split(*(part[:60] for part in sample)), {"linf": (0.06, 0.1), "l2": (0.4,)}
    found = [
        measure_model(net, data, Protocol(load_suite(name), threats, ("l2",)), seed=seed).distance
        for name in ("fast", "standard", "thorough")[: 3 - seed]
    ]
    for cheaper, dearer in pairwise(found):
        assert all((dearer[norm] <= cheaper[norm]).all() for norm in threats)
        # The same random points were found, and not only as many.
        assert (dearer["linf"] == cheaper["linf"])[cheaper["linf"] <= 0.06].float().mean() > 0.2


def test_sparing_the_textbook_attacks_changes_none_of_their_figures(net, sample, tmp_path):
    (alone := tmp_path / "alone.yaml").write_text("attacks: {fgsm: {}, cw: {}}")
    x, y = (part[:60] for part in sample)
    spared, full = (
        evaluate(net, x, y, norm="l2", eps=[0.3, 0.5], suite=s) for s in (["textbook", "fast"], alone)
    )
    assert all(spared.by_attack[name].equal(full.by_attack[name]) for name in ("fgsm", "cw"))
    assert 0 < full.by_attack["cw"].float().mean() < 1 and spared.forward_passes < 0.5 * full.forward_passes
