"""Reports for people, built from a run folder alone."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robustbench_lm.results.folder import Run

__all__ = ["headline", "write_report"]

# Both functions import on first use, so that importing `escaping` loads no plotting library.


def write_report(run: "Run", folder: str | Path) -> Path:
    """Write report.html, summary.md, leaderboard.tex and figures/ into `folder`; return the first."""
    from robustbench_lm.report.files import write_files

    return write_files(run, Path(folder))


def headline(run: "Run") -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a short leaderboard in plain text, for a terminal."""
    from robustbench_lm.report.summary import short_leaderboard
    from robustbench_lm.report.view import RunView

    return short_leaderboard(RunView(run))
