"""The figures in the findings are those of the published studies, which stay small, portable and up to date."""

import re
from pathlib import Path

import pandas as pd
import pytest

from robustbench_lm import read_run, write_report
from robustbench_lm.results.schema import is_share
from robustbench_lm.results.tables import from_csv

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "reports/published"
NUMBER = r"([-+]?\d+\.\d+)"


def published(decimals):
    found = set()
    for path in (*PUBLISHED.glob("*/summary.csv"), *PUBLISHED.glob("*/comparisons.csv")):
        for row in pd.read_csv(path, dtype=str).rename(columns={"difference": "mean"}).itertuples():
            scale = 100 if is_share(row.metric) else 1
            found.add(tuple(round(scale * float(value), decimals) for value in (row.mean, row.low, row.high)))
    return found


def test_every_interval_that_is_quoted_was_published():
    text = "".join((ROOT / page).read_text() for page in ("README.md", "docs/findings.md"))
    quoted = re.findall(rf"{NUMBER}†? \({NUMBER} to {NUMBER}\)", text.replace("\N{MINUS SIGN}", "-"))
    known = {decimals: published(decimals) for decimals in (1, 2)}
    assert len(quoted) > 50
    assert [q for q in quoted if tuple(map(float, q)) not in known[len(q[0].partition(".")[2])]] == []


def test_the_published_files_are_small_and_name_no_local_path():
    files = [file for file in PUBLISHED.glob("*/*") if file.is_file()]
    assert 0 < sum(file.stat().st_size for file in files) < 15e6
    local = re.compile(rb"[\s'\"](/home|/root|/tmp|/usr|/work)/")
    assert [file for file in files if local.search(file.read_bytes())] == []


def without_drawing(page):
    """The page with only the words of its pictures, whose geometry depends on the fonts and on matplotlib."""

    def words(svg):
        return " ".join(re.findall(r">([^<>]*[a-z]{3}[^<>]*)</text>", svg[0]))

    text = re.sub(r"<svg.*?</svg>", words, page.read_text("utf-8"), flags=re.DOTALL)
    return re.sub(r"data:image/png;base64,[^\"]*", "", text).splitlines()


@pytest.mark.parametrize("study", sorted(path.parent.name for path in PUBLISHED.glob("*/run.json")))
def test_a_published_page_is_what_the_code_makes(study, tmp_path):
    folder = PUBLISHED / study
    run = read_run(folder)
    write_report(run, tmp_path)
    for name in ("summary.md", "report.html"):
        assert without_drawing(tmp_path / name) == without_drawing(folder / name), "run `make pages`"
    for name in ("summary", "comparisons"):
        path = folder / f"{name}.csv"
        tables = from_csv(path.read_bytes(), name, path), getattr(run, name)
        pd.testing.assert_frame_equal(
            *(table.dropna(axis=1, how="all").fillna(float("nan")) for table in tables)
        )
