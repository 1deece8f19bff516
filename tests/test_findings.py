"""The figures in the findings are those of the published studies, which stay small and portable."""

import re
from pathlib import Path

import pandas as pd

from robustbench_lm.results.schema import is_share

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
    files = list(PUBLISHED.glob("*/*"))
    assert 0 < sum(file.stat().st_size for file in files) < 15e6
    assert [
        file for file in files if re.search(r"[\s'\"](/home|/root|/tmp|/usr|/work)/", file.read_text())
    ] == []
