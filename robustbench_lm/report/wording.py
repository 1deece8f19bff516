"""What the report calls things, and how it writes numbers."""

import math
from collections.abc import Iterable

from robustbench_lm.report.blocks import Column
from robustbench_lm.report.view import WORST_CASE, Condition, Measure, RunView, Scope
from robustbench_lm.results import schema
from robustbench_lm.results.readings import Reading
from robustbench_lm.threat import LINF, NORMS, format_eps

WARNED = "†"
FAILED = "‡"
MINUS = "\N{MINUS SIGN}"
SIGMA = "\N{GREEK SMALL LETTER SIGMA}"
TIMES = "\N{MULTIPLICATION SIGN}"

_ATTACKS = {
    "fgsm": "FGSM",
    "pgd": "PGD",
    "cw": "CW",
    "autoattack": "AutoAttack",
    "transfer": "Transfer",
    WORST_CASE: "Worst case",
}
_LEVELS = "pixel levels"
_NOISES = {"symmetric": "label", "instance": "instance-dependent", "transition": "transition-matrix"}
_METRICS = {
    "wrong_label_auc": "Wrong-label AUC",
    "last_accuracy": "Last checkpoint",
    "selected_accuracy": "Selected checkpoint",
    "robust_accuracy": "Worst case",
    "worst_class_accuracy": "Worst class",
    "union_accuracy": "All threats at once",
    "certified_accuracy": "Certified",
    "gaussian_accuracy": "Gaussian noise",
    "corrupted_accuracy": "Corrupted",
    schema.TEST_SET: "Test set",
    "single_draw_accuracy": "Single draw",
    "abstention_rate": "Abstentions",
    "median_margin_lower": "Proved margin",
    "median_margin_estimate": "First-order estimate",
    "intra_class_angle": "Angle within classes",
    "inter_class_angle": "Angle between classes",
    "verification_auc": "Verification AUC",
    "train_seconds": "Training time",
    "train_steps": "Steps",
    "peak_memory_mb": "Peak memory",
}
_UNITS = {"train_seconds": "s", "peak_memory_mb": "MB"}
_UNITS |= dict.fromkeys(("angular_margin", "intra_class_angle", "inter_class_angle"), "degrees")


def attack_name(attack: str | None) -> str:
    return _ATTACKS.get(attack or "", attack or "")


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric.replace("_", " ").capitalize())


def threat_name(view: RunView, threat: str | None, level: float | None = None) -> str:
    described = view.threat(threat)
    return described.title if level is None else f"{described.title} {described.level(level)}"


def size_name(view: RunView, threat: str | None) -> str:
    """What the size of a change is called."""
    return view.threat(threat).title + (" distance" if threat in NORMS else "")


def attacks_name(view: RunView, threat: str | None, *, plural: bool = True) -> str:
    """What a model is under, as in `L2 attacks`, `patch attacks` or `motion blur`."""
    described = view.threat(threat)
    is_a_name = not described.title[1:].islower() or described.title.startswith("Gaussian")
    title = described.title if is_a_name else described.title.lower()
    return f"{title} attack{'s' * plural}" if described.searches else title


def in_levels(view: RunView, threat: str | None) -> bool:
    """Whether lengths under that threat are given in 255ths, as they are if its budgets are."""
    return threat == LINF and any(
        "/" in format_eps(eps) for eps in view.manifest.protocol.threats.get(LINF, ())
    )


def quantity(view: RunView, measure: Measure) -> str:
    """What the functions that write numbers take as the `metric` for that measure."""
    return (
        _LEVELS
        if measure.metric.startswith("median_margin") and in_levels(view, measure.threat)
        else measure.metric
    )


def is_percent(metric: str) -> bool:
    return schema.is_share(metric) and not metric.endswith("_auc")


def measure_detail(view: RunView, measure: Measure) -> str:
    """What goes beneath a column's name: the threat or the layer, and the unit."""
    where = threat_name(view, measure.threat, measure.eps)
    if measure.metric == schema.TEST_SET:
        where = f"{measure.threat}" + (f" severity {measure.eps:g}" if measure.eps else "")
    if measure.metric == "gaussian_accuracy":
        where = f"{SIGMA} = {format_eps(measure.eps or 0.0)}"
    unit = "%" if is_percent(measure.metric) else _UNITS.get(measure.metric)
    return ", ".join(filter(None, (measure.layer or where, unit)))


def column(view: RunView, measure: Measure) -> Column:
    """A heading. That of a worst case under a threat that is no norm is short, since there may be many."""
    if measure.metric == "robust_accuracy" and measure.threat not in NORMS:
        threat = view.threat(measure.threat)
        return Column(threat.title, f"{threat.level(measure.eps or 0)}, %")
    return Column(metric_name(measure.metric), measure_detail(view, measure))


def examples_name(view: RunView, condition: Condition) -> str:
    """How many examples the condition's models were trained on."""
    trained, size = view.trained_on(condition), condition.train_size
    return f"{size:,} examples" if trained == size else f"{trained:,} of {size:,} examples"


def scope_name(condition: Condition) -> str:
    return condition.dataset if condition.model is None else f"{condition.model} on {condition.dataset}"


def scope_label(view: RunView, condition: Condition) -> str:
    """What tells the condition's data set and model from the run's others. Empty if there are none."""
    datasets, models = (len({scope.main[part] for scope in view.scopes}) > 1 for part in (0, 1))
    return (
        scope_name(condition)
        if datasets and models
        else condition.dataset
        if datasets
        else (condition.model or "") * models
    )


def noise_name(condition: Condition) -> str:
    detail, rate = (
        (condition.noise_type or "").partition(":")[2],
        f"{100 * (condition.label_noise or 0):.4g}%",
    )
    if not condition.has_regime:
        return "clean labels"
    if condition.kind == "file":
        return f"labels from {detail}"
    if condition.kind == "imbalance":
        return f"{detail}:1 class imbalance"
    name = (
        f"{rate} {_NOISES.get(condition.kind, condition.kind)} noise" if condition.noisy else condition.kind
    )
    return f"{name} ({detail})" if detail else name


def regime_name(scope: Scope, condition: Condition) -> str:
    """How the condition differs from clean labels on the full training set."""
    parts = [noise_name(condition)] if condition.has_regime else []
    if condition.train_size != scope.main.train_size:
        parts.append(f"{condition.train_size:,} training examples")
    return " and ".join(parts) or "clean labels and all data"


def trained_name(view: RunView, condition: Condition, method: str) -> str:
    """A method with whatever else it takes to tell which trained models are meant."""
    scope = view.scope_of(condition)
    model = view.architectures.get(method, condition.model)
    parts = [scope_name(condition._replace(model=model))] * (len(view.scopes) > 1)
    parts += [regime_name(scope, condition)] * (condition != scope.main)
    return f"{method} ({', '.join(parts)})" if parts else method


def number(metric: str, value: float, *, signed: bool = False) -> str:
    """A value without its unit: a share in percent to one decimal, anything else to three digits."""
    if math.isnan(value):
        return "undefined"
    if metric == _LEVELS and 0 < abs(value) < math.inf:
        return number("margin", 255 * value, signed=signed) + "/255"
    size = abs(value)
    if math.isinf(value):
        digits = "∞"
    elif is_percent(metric):
        digits = f"{100 * size:.1f}"
    elif size >= 100 or size == 0 or metric == "train_steps":
        digits = f"{size:,.0f}"
    else:
        digits = f"{size:#.3g}".removesuffix(".")
    if not digits.strip("0."):
        return digits
    return (MINUS if value < 0 else "+" if signed else "") + digits


def interval(metric: str, low: float, high: float, *, signed: bool = False) -> str:
    """`low to high`, or nothing where there is no interval."""
    if math.isnan(low) or math.isnan(high):
        return ""
    return f"{number(metric, low, signed=signed)} to {number(metric, high, signed=signed)}"


def amount(metric: str, value: float) -> str:
    """A value as it stands in a sentence."""
    return number(metric, value) + ("%" if is_percent(metric) else "")


def with_interval(metric: str, reading: Reading) -> str:
    span = interval(metric, reading.low, reading.high)
    return amount(metric, reading.mean) + f" ({span})" * bool(span)


def points(metric: str, difference: float) -> str:
    return number(metric, difference, signed=True) + " points" * is_percent(metric)


def distance(view: RunView, threat: str | None, length: float) -> str:
    """The size of a change, in pixel levels if the budgets are."""
    if threat not in NORMS:
        return view.threat(threat).level(float(f"{length:.4g}"))
    return number(_LEVELS, length) if in_levels(view, threat) else f"{length:.3g}"


def p_value(p: float) -> str:
    if p < 0.001:
        return "p < 0.001"
    # Near 0.05, two decimals could seem to contradict the verdict.
    return f"p = {math.floor(1000 * p) / 1000:.3f}" if p < 0.1 else f"p = {p:.2f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], *, most: int = 4, joint: str = "and") -> str:
    """`a, b and c`, cut short after `most` names."""
    names = list(names)
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return f" {joint} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]
