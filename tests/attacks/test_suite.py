"""Suite files."""

import pytest

from robustbench_lm import InputError
from robustbench_lm.attacks import load_suite
from robustbench_lm.attacks.suite import make_entry
from robustbench_lm.evaluation.protocol import VERSION
from robustbench_lm.store import as_keyed, content_key

VERSIONS = {
    "textbook": (1, "e7c52c50f218"),
    "fast": (3, "e665bcc453eb"),
    "standard": (4, "62032795341f"),
    "thorough": (4, "b42c1ba3f654"),
    "autoattack": (2, "55dae3ccf6b7"),
}


@pytest.mark.parametrize("name", VERSIONS)
def test_a_shipped_suite_changes_only_with_its_version(name):
    """Users' baselines stay comparable only if each change raises `version`, and is never weaker."""
    suite = load_suite(name)
    listed = [entry for entry in suite.without("l1").entries if entry.shipped_in]
    assert (suite.shipped_versions[name], content_key(listed)[:12]) == VERSIONS[name]


def test_the_default_margin_attack_changes_only_with_the_evaluators_version():
    assert (VERSION, content_key(load_suite("fgsm").select("l2", "margin"))[:12]) == (4, "dec80e5e6f09")


def test_thorough_only_appends_to_standard():
    """Seeds derive from an entry's name, so the same entries in the same order break the same examples."""
    standard, thorough = (
        [entry for entry in load_suite(name).entries if entry.role != "margin"]
        for name in ("standard", "thorough")
    )
    assert thorough[: len(standard)] == standard
    assert {entry.role for entry in thorough[len(standard) :]} == {"follow-up", "last-resort"}


@pytest.mark.parametrize("name", ["fast", "standard", "thorough"])
def test_our_suites_can_escalate_past_misleading_gradients(name):
    escalations = {entry.spec.name for entry in load_suite(name).select("linf", "escalation")}
    assert {"averaged-pgd", "substitute", "patch-search"} <= escalations


@pytest.mark.parametrize(
    ("attack", "named", "listed"),
    [
        ("race", {"smoothing": 0.25, "steps": 24, "share": "1/2"}, [24, 0.5, 0.25]),
        ("race", {"steps": 24, "share": 1, "smoothing": 1.5, "noise": 1.2}, [24, 1, 1.5, 1.2]),
        ("annealed-race", {"steps": 24, "share": 1, "smoothing": 1.5}, [24, 1, 1.5, 0]),
        ("boundary-walk", {"keep": 2, "steps": 20}, [20, 2]),
    ],
)
def test_a_stage_by_name_is_stored_as_its_list(attack, named, listed):
    first, second = (make_entry(attack, {"rounds": [stage]}) for stage in (named, listed))
    assert content_key(first) == content_key(second)
    assert as_keyed(first)["spec"]["settings"]["rounds"] == [listed]


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"step": 2, "share": 1, "smoothing": 0}, "rounds: unknown key 'step'.*steps"),
        ({"steps": 0, "share": 1, "smoothing": 0}, "rounds: steps: should be greater than 0"),
        ([2, 1], "rounds: smoothing: this key is required"),
        ([2, 1, 0, 0, 0], "rounds: each stage has the keys steps, share, smoothing, noise"),
        (24, "rounds: each stage has the keys"),
    ],
)
def test_a_bad_stage_is_refused_by_name(stage, message):
    with pytest.raises(InputError, match=message):
        make_entry("race", {"rounds": [stage]})


def test_a_file_extends_a_shipped_suite_and_nothing_else(tmp_path):
    (path := tmp_path / "more.yaml").write_text("{extends: fast, attacks: {ddn: {}}}")
    assert load_suite(path).entries[: len(load_suite("fast").entries)] == load_suite("fast").entries
    path.write_text("{extends: more.yaml, attacks: {ddn: {}}}")
    with pytest.raises(InputError, match="suite to extend"):
        load_suite(path)
