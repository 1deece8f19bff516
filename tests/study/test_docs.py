"""The manual's snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from robustbench_lm.attacks import load_suite
from robustbench_lm.runner import outlook

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_snippets_run():
    loop, attack = {}, {}
    exec(blocks("comparing.md", "python")[0], loop)
    exec(blocks("evaluating.md", "python")[0], attack)
    assert all(parameter.grad.any() for parameter in loop["model"].parameters())
    assert attack["e"].robust.tolist() != [[True] * 100] * 2


def test_the_configs_plan_and_the_suite_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in blocks("comparing.md", "yaml") + blocks("evaluating.md", "yaml"):
        Path(text.split()[1]).write_text(text)
    assert outlook("study.yaml").trials == 4 * 3 * 3
    assert outlook("tuned.yaml").stages["tuning"] == (0, 8)
    assert [entry.name for entry in load_suite("suite.yaml").select("linf", "compare")] == [
        "pgd-100",
        "momentum",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
