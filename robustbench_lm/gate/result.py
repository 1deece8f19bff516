"""What a check found, and how it reads as plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from robustbench_lm.gate.metrics import Metric
from robustbench_lm.report.escaping import one_line
from robustbench_lm.report.wording import counted

MetricVerdict = Literal["passed", "inconclusive", "regression"]
Verdict = Literal["passed", "inconclusive", "regression", "not-comparable"]

_WORST_FIRST = ("regression", "inconclusive", "passed")
_INDICES_SHOWN = 20
_LINES_SHOWN = 25


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The verdict on one metric.

    `subject` names the method and cell, and is empty for an eval. `drop`, its 95% interval `low` to `high`
    and `tolerance` are differences of fractions for an accuracy, and shares of `baseline` for a margin; a
    positive drop is a loss. `p` is one-sided and corrected across the check. `newly_broken` holds indices
    into the test set, and `newly_broken_names` those examples' files or ids, if they have any.
    """

    subject: str
    figure: Metric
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

    @property
    def metric(self) -> Metric:
        return self.figure

    @property
    def name(self) -> str:
        return f"{self.figure} of {self.subject}" if self.subject else str(self.figure)

    def describe_change(self) -> str:
        """Format the change, as in `-5.00 points (-6.40 to -3.60)`. A loss is negative, unlike `drop`."""
        if math.isnan(self.drop):
            return "not measurable"
        change = self.figure.format_change(-self.drop, sign="+")
        if not self.low < self.high:
            return change
        ends = (self.figure.format_change(-end, sign="+", unit=False) for end in (self.high, self.low))
        return f"{change} ({' to '.join(ends)})"

    def describe_newly_broken(self, most: int | None = _INDICES_SHOWN) -> str:
        shown = (self.newly_broken_names or self.newly_broken)[:most]
        rest = len(self.newly_broken) - len(shown)
        listed = ", ".join(map(str, shown)) + (f" and {rest:,} more" if rest else "")
        return f"{counted(len(self.newly_broken), 'test example')} newly broke: {one_line(listed)}"

    def __str__(self) -> str:
        old, new = map(self.figure.format_value, (self.baseline, self.value))
        return one_line(f"{self.name}: {old} -> {new}, {self.describe_change()}; {self.reason}")


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The outcome of `check`. It is true exactly when `run-bench check` would exit 0.

    `problems` say why the runs cannot be judged; `notes` never affect the verdict.
    """

    findings: tuple[Finding, ...] = ()
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    strict: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.problems or not self.findings:
            return "not-comparable"
        return self.worst_first()[0].verdict

    @property
    def exit_code(self) -> int:
        codes = {"passed": 0, "regression": 1, "not-comparable": 3, "inconclusive": 4 if self.strict else 0}
        return codes[self.verdict]

    @property
    def passed(self) -> bool:
        """Whether the gate lets the run through, as it does an inconclusive one unless `strict`."""
        return self.exit_code == 0

    @property
    def headline(self) -> str:
        if self.verdict == "not-comparable":
            return "Not comparable: the run cannot be judged against this baseline."
        count = sum(finding.verdict == self.verdict for finding in self.findings)
        metrics = f"{count} of {counted(len(self.findings), 'metric')}"
        if self.verdict == "inconclusive":
            outcome = "which fails a strict check" if self.strict else "which fails only a strict check"
            return f"Inconclusive: the data cannot tell for {metrics}, {outcome}."
        if self.verdict == "regression":
            return f"Regression in {metrics}."
        return f"Passed: {metrics} within tolerance."

    def worst_first(self) -> list[Finding]:
        return sorted(self.findings, key=lambda finding: _WORST_FIRST.index(finding.verdict))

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
        notes = [f"{'note':14}{one_line(note)}" for note in self.notes]
        lines = [line for part in (problems, findings, notes) for line in shortened(part)]
        return "\n  ".join([self.headline, *lines])


def chance(p: float) -> str:
    return "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"


def shortened(lines: Sequence[str], most: int = _LINES_SHOWN) -> list[str]:
    """The first lines and a count of the rest: a large study has hundreds."""
    return [*lines[:most], *([f"and {len(lines) - most:,} more"] if len(lines) > most else [])]
