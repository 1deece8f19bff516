"""What happened along the way, as listings: audit warnings, failed trials and tuning."""

import json
from collections import defaultdict
from collections.abc import Sequence

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Listing
from robustbench_lm.report.view import RunView, Scope
from robustbench_lm.results import schema
from robustbench_lm.results.schema import Row


def warnings(view: RunView, scope: Scope) -> list[Listing]:
    """List the audit's warnings, with a row and one message for each method and sign."""
    groups = defaultdict(list)
    for warning in _within(view, scope, view.manifest.warnings):
        groups[warning["method"], warning["sign"]].append(warning)
    rows = []
    for (method, sign), found in groups.items():
        threats = dict.fromkeys(wording.threat_name(w.get("norm"), w.get("eps")) for w in found)
        where = [", ".join(filter(None, threats))]
        if not view.is_eval:
            where += [_seeds(found), *_regimes(view, scope, found)]
        example = f" (The first of {len(found)} such findings.)" if len(found) > 1 else ""
        rows.append((method, sign, "; ".join(filter(None, where)), found[0]["message"] + example))
    return _listing("", ("Sign", "Where", "What was found"), rows)


def failures(view: RunView, scope: Scope) -> list[Listing]:
    groups = defaultdict(list)
    for failure in _within(view, scope, view.manifest.failures):
        groups[failure["method"], view.cell(failure), failure["reason"]].append(failure)
    rows = [
        (method, "; ".join([_seeds(found), *_regimes(view, scope, found)]), reason)
        for (method, _, reason), found in groups.items()
    ]
    return _listing("", ("Where", "Reason"), rows)


def tuning(view: RunView, scope: Scope) -> list[Listing]:
    """The settings that were chosen, then every candidate."""
    header = ("Training set", "Settings", "Validation score")
    chosen, tried = [], []
    for row in _within(view, scope, schema.rows(view.run.tuning)):
        score = "failed" if row["score"] is None else f"{row['score']:.4g}"
        fields = (
            row["method"],
            wording.regime_name(scope, view.cell(row)),
            _settings(row["settings"]),
            score,
        )
        tried.append((*fields, "chosen" if row["chosen"] else ""))
        chosen += [fields] * bool(row["chosen"])
    everything = _listing("Every candidate", (*header, "Outcome"), tried, folded=True)
    return _listing("Chosen settings", header, chosen) + everything


def _within(view: RunView, scope: Scope, rows: list[Row]) -> list[Row]:
    order = {method: position for position, method in enumerate(view.all_methods)}
    found = (row for row in rows if view.cell(row)[:2] == scope.main[:2])
    return sorted(found, key=lambda row: order.get(row["method"], len(order)))


def _seeds(rows: list[Row]) -> str:
    seeds = sorted({row["seed"] for row in rows})
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def _regimes(view: RunView, scope: Scope, rows: list[Row]) -> list[str]:
    if not scope.regimes:
        return []
    return list(dict.fromkeys(wording.regime_name(scope, view.cell(row)) for row in rows))


def _settings(text: str | None) -> str:
    try:
        settings = json.loads(text or "{}")
    except json.JSONDecodeError:
        return text or ""
    if not isinstance(settings, dict):
        return str(settings)
    return ", ".join(f"{key}: {value}" for key, value in settings.items()) or "defaults"


def _listing(
    title: str, header: tuple[str, ...], rows: Sequence[tuple[str, ...]], *, folded: bool = False
) -> list[Listing]:
    return [Listing(title, ("Method", *header), tuple(rows), folded)] if rows else []
