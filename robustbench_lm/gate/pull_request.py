"""A check as Markdown, for a pull request's comment or a job's summary."""

from collections.abc import Sequence

from robustbench_lm.gate.result import CheckResult, Finding, shortened
from robustbench_lm.report.escaping import markdown

# GitHub refuses a comment of over 65,536 characters.
_ROWS_SHOWN = 50
_HEADER = ("| Verdict | Figure | Baseline | Run | Change (95% interval) |", "|---|---|--:|--:|--:|")


def to_markdown(result: CheckResult) -> str:
    """The verdict, then the problems, the figures with the worst first, the reasons and the notes."""
    findings = result.worst_first()
    blocks = [f"### Robustness check\n\n**{result.headline}**", _bullets(result.problems)]
    if findings:
        blocks.append("\n".join([*_HEADER, *map(_row, findings[:_ROWS_SHOWN])]))
    if rest := findings[_ROWS_SHOWN:]:
        blocks.append(f"Of {len(rest):,} more figures, {sum(f.verdict == 'passed' for f in rest):,} passed.")
    blocks.append(_bullets([_account(finding) for finding in findings if finding.verdict != "passed"]))
    if result.notes:
        blocks += ["Notes:", _bullets(result.notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _row(finding: Finding) -> str:
    verdict = finding.verdict if finding.verdict == "passed" else f"**{finding.verdict}**"
    values = map(finding.figure.format_value, (finding.baseline, finding.value))
    return f"| {' | '.join([verdict, markdown(finding.name), *values, finding.describe_change()])} |"


def _account(finding: Finding) -> str:
    broken = f" {finding.describe_newly_broken()}." if finding.newly_broken else ""
    return f"{finding.name[0].upper()}{finding.name[1:]}: {finding.reason}.{broken}"


def _bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {markdown(sentence)}" for sentence in shortened(sentences))
