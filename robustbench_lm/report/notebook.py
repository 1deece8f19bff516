"""A run as a notebook or a prompt shows it: its answer."""

from robustbench_lm.report import summary, tabulation
from robustbench_lm.report.escaping import one_line
from robustbench_lm.report.opening import is_one_model, opening
from robustbench_lm.report.view import RunView
from robustbench_lm.results.folder import Run


def as_text(run: Run) -> str:
    claims = (claim for answer in opening(RunView(run)).answers for claim in answer.lead)
    lines = [f"<Run {run.manifest.name}" + (f" in {run.folder}>" if run.folder else ">"), *map(str, claims)]
    return "\n".join(map(one_line, lines))


def as_markdown(run: Run) -> str:
    """The answer, the leaderboards, and how far to trust them."""
    view = RunView(run)
    found, scopes = opening(view), () if is_one_model(view) else view.scopes
    parts = [summary.claim(claim) for answer in found.answers for claim in answer.lead]
    parts += [summary.table(table) for scope in scopes for table in tabulation.leaderboard(view, scope.main)]
    return "\n\n".join([*parts, summary.bullets(found.caveats)])
