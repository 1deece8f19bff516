"""Reports for people, built from a run folder alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robustbench_lm.results.folder import Run

__all__ = ["write_report"]


def write_report(
    run: "Run",
    folder: str | Path,
    *,
    methods: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
    deviation: bool = False,
    examples: bool = True,
) -> Path:
    """Write report.html, summary.md, leaderboard.tex and figures/ into `folder`; return the first.

    `methods` chooses and orders the methods, and `names` gives them display names. With `deviation`, tables show
    the mean ± the standard deviation over seeds in place of intervals. Without `examples`, the page has no picture,
    row or name of any example.
    """
    # Imported here, so that importing `escaping` loads no plotting library.
    from robustbench_lm.report.files import write_files
    from robustbench_lm.report.view import RunView

    view = RunView(run, methods=methods, names=names, deviation=deviation, examples=examples)
    return write_files(view, Path(folder))
