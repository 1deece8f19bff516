"""Suite files."""

import pytest

from robustbench_lm import InputError
from robustbench_lm.attacks import load_suite
from robustbench_lm.attacks.suite import make_entry
from robustbench_lm.store import content_key

VERSIONS = {
    "textbook": (1, "e56b9b844732"),
    "standard": (1, "6148b2db3cbc"),
    "thorough": (1, "a23eb72655c2"),
    "autoattack": (1, "336866594d39"),
}


@pytest.mark.parametrize("name", VERSIONS)
def test_a_shipped_suite_changes_only_with_its_version(name):
    """Users' baselines stay comparable only if each change raises `version`, and is never weaker."""
    suite = load_suite(name)
    assert (suite.shipped_versions[name], content_key(suite)[:12]) == VERSIONS[name]


def test_a_renamed_setting_keeps_its_released_name_and_key():
    assert (
        make_entry("race", {"rivals": 2}) == make_entry("race", {"target_classes": 2}) != make_entry("race")
    )
    with pytest.raises(InputError, match="target_classes is given twice, once as rivals"):
        make_entry("race", {"rivals": 2, "target_classes": 3})
