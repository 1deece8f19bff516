"""A check as JUnit XML: a test case for each figure, and one for whether the runs can be compared."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from robustbench_lm.gate.result import CheckResult
from robustbench_lm.report.escaping import one_line

_SUITE = "robustness"
# XML cannot hold these even when escaped; `one_line` removes the control characters.
_NOT_XML = dict.fromkeys([0xFFFE, 0xFFFF, *range(0xD800, 0xE000)], " ")


def to_junit(result: CheckResult) -> str:
    """A regression is a failure and a problem an error. Inconclusive is skipped, or a failure if strict."""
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
