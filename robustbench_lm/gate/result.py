"""What a check found, as plain text, as JUnit XML, and as Markdown for a pull request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from robustbench_lm.gate.metrics import Metric
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.report.escaping import markdown, one_line
from robustbench_lm.report.wording import counted

MetricVerdict = Literal["passed", "inconclusive", "regression"]
Verdict = Literal["passed", "inconclusive", "regression", "not-comparable"]

_WORST_FIRST = ("regression", "inconclusive", "passed")
_INDICES_SHOWN = 20
_LINES_SHOWN = 25
_SUITE = "robustness"
# XML cannot hold these even when escaped; `one_line` removes the control characters.
_NOT_XML = dict.fromkeys([0xFFFE, 0xFFFF, *range(0xD800, 0xE000)], " ")
# GitHub refuses a comment of over 65,536 characters.
_ROWS_SHOWN = 50
_HEADER = ("| Verdict | Metric | Baseline | Run | Change (95% interval) |", "|---|---|--:|--:|--:|")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The verdict on one metric.

    `subject` names the method and condition, and is empty for an eval. `drop`, its 95% interval `low` to `high`
    and `tolerance` are differences of fractions for an accuracy, and shares of `baseline` for a margin; a
    positive drop is a loss. `p` is one-sided and corrected across the check. `newly_broken` holds indices
    into the test set, and `newly_broken_names` those examples' files or ids, if they have any. `doubts` are
    the audit's warning codes that put `value` in doubt. An inconclusive finding with `needs_evidence` fails even
    a check that is not strict.
    """

    subject: str
    metric: Metric
    verdict: MetricVerdict
    reason: str
    baseline: float
    value: float
    drop: float
    low: float
    high: float
    p: float
    tolerance: float
    floor: float | None
    paired_by: Literal["examples", "seeds"]
    pairs: int
    pairs_needed: int | None
    newly_broken: tuple[int, ...]
    newly_broken_names: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    needs_evidence: bool = False

    @property
    def name(self) -> str:
        return f"{self.metric} of {self.subject}" if self.subject else str(self.metric)

    def describe_change(self) -> str:
        """Format the change, as in `-5.00 points (-6.40 to -3.60)`. A loss is negative, unlike `drop`."""
        if math.isnan(self.drop):
            return "not measurable"
        change = self.metric.format_change(-self.drop, sign="+")
        if not self.low < self.high:
            return change
        ends = (self.metric.format_change(-end, sign="+", unit=False) for end in (self.high, self.low))
        return f"{change} ({' to '.join(ends)})"

    def describe_newly_broken(self, most: int | None = _INDICES_SHOWN, *, named: bool = True) -> str:
        """List the examples by name, or else by their position in the test set."""
        shown = ((named and self.newly_broken_names) or self.newly_broken)[:most]
        rest = len(self.newly_broken) - len(shown)
        listed = ", ".join(map(str, shown)) + (f" and {rest:,} more" if rest else "")
        return f"{counted(len(self.newly_broken), 'test example')} newly broke: {one_line(listed)}"

    def describe_doubts(self) -> str:
        return f" (in doubt: {', '.join(self.doubts)})" if self.doubts else ""

    def __str__(self) -> str:
        old, new = map(self.metric.format_value, (self.baseline, self.value))
        return one_line(
            f"{self.name}: {old} -> {new}{self.describe_doubts()}, {self.describe_change()}; {self.reason}"
        )


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The outcome of `check`. It is true exactly when `run-bench check` would exit 0.

    `problems` say why the runs cannot be judged; `notes` never affect the verdict. `errors` are the messages of
    commands and trials that failed. They may quote the data, so the Markdown leaves them out.
    """

    findings: tuple[Finding, ...] = ()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    strict: bool = False
    errors: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        if self.problems or not self.findings:
            return "not-comparable"
        return self.worst_first()[0].verdict

    @property
    def exit_code(self) -> int:
        if self.verdict == "inconclusive":
            return 4 if any(map(self.fails, self.findings)) else 0
        return {"passed": 0, "regression": 1, "not-comparable": 3}[self.verdict]

    def fails(self, finding: Finding) -> bool:
        if finding.verdict == "inconclusive":
            return self.strict or finding.needs_evidence
        return finding.verdict == "regression"

    @property
    def passed(self) -> bool:
        """Whether the gate lets the run through: the evidence rules out a large drop, or with `strict` any."""
        return self.exit_code == 0

    @property
    def headline(self) -> str:
        if self.verdict == "not-comparable":
            return "Not comparable: the run cannot be judged against this baseline."
        count = sum(finding.verdict == self.verdict for finding in self.findings)
        metrics = f"{count} of {counted(len(self.findings), 'metric')}"
        if self.verdict == "regression":
            headline = f"Regression in {metrics}."
        elif self.verdict == "passed":
            headline = f"Passed: {metrics} within tolerance."
        elif lacking := sum(finding.needs_evidence for finding in self.findings):
            headline = f"Inconclusive, and failed: the evidence is too weak for {counted(lacking, 'metric')}."
        elif self.strict:
            headline = f"Inconclusive: the data cannot tell for {metrics}, which fails a strict check."
        else:
            headline = (
                f"Inconclusive for {metrics}, but a large drop is ruled out. Only a strict check fails."
            )
        doubted = sum(bool(finding.doubts) for finding in self.findings)
        return f"{headline} The audit puts {counted(doubted, 'metric')} in doubt." if doubted else headline

    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda f: (_WORST_FIRST.index(f.verdict), not f.needs_evidence))

    def assert_passed(self) -> None:
        """Raise an AssertionError that holds the whole account, unless the check passed."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.passed:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Give the verdict and its first cause, short enough for pytest to show after `assert check(...)`."""
        causes = [*self.problems, *(str(f) for f in self.worst_first() if f.verdict != "passed")]
        return f"<{self.verdict}: {causes[0]}>" if causes else f"<{self.headline}>"

    def __str__(self) -> str:
        findings = []
        for finding in self.worst_first():
            broke = finding.newly_broken and finding.verdict != "passed"
            detail = f"\n{'':16}{finding.describe_newly_broken()}" if broke else ""
            findings.append(f"{finding.verdict:14}{finding}{detail}")
        problems = [f"{'problem':14}{one_line(problem)}" for problem in self.problems]
        errors = [f"{'error':14}{one_line(error)}" for error in self.errors]
        notes = [f"{'note':14}{one_line(note)}" for note in self.notes]
        lines = [line for part in (problems, errors, findings, notes) for line in shortened(part)]
        return "\n  ".join([self.headline, *lines])


def shortened(lines: Sequence[str], most: int = _LINES_SHOWN) -> list[str]:
    """The first lines and a count of the rest: a large study has hundreds."""
    return [*lines[:most], *([f"and {len(lines) - most:,} more"] if len(lines) > most else [])]


def to_junit(result: CheckResult) -> str:
    """Render a test case per metric. A problem is an error, and an inconclusive metric that passes is skipped."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=_SUITE)
    case = SubElement(suite, "testcase", classname=_SUITE, name="the runs are comparable")
    if result.verdict == "not-comparable":
        causes = (*result.problems, *result.errors) or (result.headline,)
        SubElement(case, "error", message=_text(causes[0]), type=result.verdict).text = _text(*causes)
    if result.notes:
        SubElement(case, "system-out").text = _text(*result.notes)
    for finding in result.findings:
        case = SubElement(suite, "testcase", classname=_SUITE, name=_text(finding.name))
        broken = [finding.describe_newly_broken(None)] if finding.newly_broken else []
        account = _text(str(finding), *broken)
        if result.fails(finding):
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
    return "\n".join(without_absolute_paths(one_line(line)).translate(_NOT_XML) for line in lines)


def to_markdown(result: CheckResult) -> str:
    """The verdict, then the problems, the metrics with the worst first, the reasons and the notes.

    It is meant to be posted, so it names no example.
    """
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
    old, new = map(finding.metric.format_value, (finding.baseline, finding.value))
    new = markdown(new + finding.describe_doubts())
    return f"| {' | '.join([verdict, markdown(finding.name), old, new, finding.describe_change()])} |"


def _account(finding: Finding) -> str:
    broken = f" {finding.describe_newly_broken(named=False)}." if finding.newly_broken else ""
    return f"{finding.name[0].upper()}{finding.name[1:]}: {finding.reason}.{broken}"


def _bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {markdown(without_absolute_paths(sentence))}" for sentence in shortened(sentences))
