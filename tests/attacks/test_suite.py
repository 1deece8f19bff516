"""Suite files."""

import pytest

from robustbench_lm import InputError
from robustbench_lm.attacks import load_suite
from robustbench_lm.attacks.suite import make_entry
from robustbench_lm.store import content_key

VERSIONS = {
    "textbook": (1, "e56b9b844732"),
    "fast": (1, "a8b8ffdb6679"),
    "standard": (2, "7bfe2d545ba0"),
    "thorough": (2, "ed19b8ee8810"),
    "autoattack": (1, "336866594d39"),
}


@pytest.mark.parametrize("name", VERSIONS)
def test_a_shipped_suite_changes_only_with_its_version(name):
    """Users' baselines stay comparable only if each change raises `version`, and is never weaker."""
    suite = load_suite(name)
    assert (suite.shipped_versions[name], content_key(suite.without("l1"))[:12]) == VERSIONS[name]


def test_a_renamed_setting_keeps_its_released_name_and_key():
    assert (
        make_entry("race", {"rivals": 2}) == make_entry("race", {"target_classes": 2}) != make_entry("race")
    )
    with pytest.raises(InputError, match="target_classes is given twice, once as rivals"):
        make_entry("race", {"rivals": 2, "target_classes": 3})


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
