"""A check's result as JUnit XML, and as Markdown for a pull request."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from robustbench_lm.gate.result import CheckResult, Finding, shortened
from robustbench_lm.report.escaping import markdown, one_line

_SUITE = "robustness"
# XML cannot hold these even when escaped; `one_line` removes the control characters.
_NOT_XML = dict.fromkeys([0xFFFE, 0xFFFF, *range(0xD800, 0xE000)], " ")
# GitHub refuses a comment of over 65,536 characters.
_ROWS_SHOWN = 50
_HEADER = ("| Verdict | Metric | Baseline | Run | Change (95% interval) |", "|---|---|--:|--:|--:|")


def to_junit(result: CheckResult) -> str:
    """Render a test case per metric. A regression fails, a problem is an error, and inconclusive is skipped."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=_SUITE)
    case = SubElement(suite, "testcase", classname=_SUITE, name="the runs are comparable")
    if result.verdict == "not-comparable":
        causes = result.problems or (result.headline,)
        SubElement(case, "error", message=_text(causes[0]), type=result.verdict).text = _text(*causes)
    if result.notes:
        SubElement(case, "system-out").text = _text(*result.notes)
    for finding in result.findings:
        case = SubElement(suite, "testcase", classname=_SUITE, name=_text(finding.name))
        broken = [finding.describe_newly_broken(None)] if finding.newly_broken else []
        account = _text(str(finding), *broken)
        if finding.verdict == "regression" or (finding.verdict == "inconclusive" and result.strict):
            SubElement(case, "failure", message=_text(str(finding)), type=finding.verdict).text = account
            continue
        if finding.verdict == "inconclusive":
            SubElement(case, "skipped", message=_text(str(finding)))
        SubElement(case, "system-out").text = account
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for attribute, path in counted.items():
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _text(*lines: str) -> str:
    return "\n".join(one_line(line).translate(_NOT_XML) for line in lines)


def to_markdown(result: CheckResult) -> str:
    """The verdict, then the problems, the metrics with the worst first, the reasons and the notes."""
    findings = result.worst_first()
    blocks = [f"### Robustness check\n\n**{result.headline}**", _bullets(result.problems)]
    if findings:
        blocks.append("\n".join([*_HEADER, *map(_row, findings[:_ROWS_SHOWN])]))
    if rest := findings[_ROWS_SHOWN:]:
        blocks.append(f"Of {len(rest):,} more metrics, {sum(f.verdict == 'passed' for f in rest):,} passed.")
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
