"""What to try next with an evaluated model, the most pressing first. Each step has a command where one can be given."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from robustbench_lm import stats
from robustbench_lm.report import audit, breakdown, wording
from robustbench_lm.report.blocks import Statement
from robustbench_lm.report.questions import main_measure
from robustbench_lm.report.view import CLEAN, Condition, Measure, RunView
from robustbench_lm.results.destination import run_folder
from robustbench_lm.threat import NORMS, format_eps

#: An interval wider than this is worth more examples.
_WIDE = 0.06
#: By warning code: what to do, and the options of `eval` that do it.
_REMEDIES: dict[str, tuple[str, dict[str, str]]] = {
    "black-box": ("Give a similar network, whose gradients the attacks can use, as --surrogate.", {}),
    "unreliable-gradients": ("Give a similar, smooth network as --surrogate.", {}),
    "solver-stopped": ("Give the solver longer.", {"--exact": "120"}),
    "weak-suite": ("Attack again with stronger attacks.", {"--suite": "standard"}),
    "unstable-predictions": ("Make the model independent of the rest of its batch.", {}),
    "invalid-points": ("Find where the model returns NaN or infinite gradients.", {}),
    "close-votes": ("Give each vote more draws.", {"--draws": "64"}),
}
_LONGER = "Attack again for longer.", {"--suite": "thorough"}


def next_steps(view: RunView) -> Iterator[Statement]:
    condition, (model,) = view.scopes[0].main, view.all_methods
    found, measure, data = (
        audit.findings(view),
        main_measure(view, condition),
        view.manifest.datasets[condition.dataset],
    )
    clean, reading = (view.readings(condition, m)[model] for m in (CLEAN, measure))
    doubts = [
        finding.sign for finding in found if finding.doubts_worst_case and finding.threat in (None, *NORMS)
    ]
    if stats.near_chance(clean.mean, len(data.classes)) or "collapsed" in doubts:
        advice = "Check the normalisation (--mean, --std), the class order (--classes) and the weights."
        yield Statement("Check the set-up", f"The model is hardly better than a guess. {advice}")
        return
    if remedies := [
        _LONGER if c == "black-box" and data.table else _REMEDIES.get(c, _LONGER) for c in doubts
    ]:
        options = {option: value for _, given in remedies for option, value in given.items()}
        yield Statement(
            "Settle the warning", " ".join(dict.fromkeys(text for text, _ in remedies)), _again(view, options)
        )
    if measure.attack and reading.mean <= clean.mean / 2:
        yield _training(view, condition, measure, 1 - reading.mean / clean.mean)
    if any(finding.sign == audit.MASKED for finding in found):
        yield Statement(
            "Do not rely on PGD", "It overstates this model. Quote and gate the worst case.", see="audit"
        )
    if (frame := breakdown.examples_of(view, condition, model)) is not None:
        classes = breakdown.shares_by(frame, frame["label"]).query("weak").index
        if weak := wording.listed(view.class_name(condition, label) for label in classes):
            text = f"Clearly below the rest: {weak}. Check their data and labels."
            yield Statement("Look at weak classes", text, see="classes")
    if measure.attack and reading.high - reading.low > _WIDE:
        text = f"The interval is {100 * (reading.high - reading.low):.0f} points wide."
        text += " Four times as many examples would halve it."
        more = min(4 * data.examples, sum(data.class_sizes))
        yield Statement(
            "Attack more examples",
            text,
            _again(view, {"--examples": str(more)}) if more > data.examples else "",
        )
    if measure.threat in NORMS and not view.manifest.protocol.margins:
        yield Statement(
            "Measure margins",
            "Find how close each example is to being misclassified.",
            _again(view, {"--margins": ""}),
        )
    if (
        measure.threat in NORMS
        and not view.measures(condition, "certified_accuracy", "median_margin_lower")
        and not found
    ):
        yield Statement(
            "Ask for proof",
            "Attacks give upper bounds only. This tries to prove a lower one.",
            _again(view, {"--certify": ""}),
        )
    words = _words(view)
    folder = next((words[at + 1] for at, word in enumerate(words[:-1]) if word == "--out"), None)
    command = shlex.join(
        [
            "run-bench",
            "baseline",
            str(run_folder(folder, f"eval-{view.manifest.name}")),
            "robustness-baseline",
        ]
    )
    yield Statement("Guard it", "Keep this run, against which run-bench check tests the next model.", command)


def _training(view: RunView, condition: Condition, measure: Measure, lost: float) -> Statement:
    """How to train for the threat, and a study that shows what that gains on the user's own data."""
    text, given = f"It loses {lost:.0%} of its correct answers.", view.manifest.config
    if measure.threat not in NORMS:
        return Statement(
            "Train for this threat", f"{text} Apply such changes to its training images at random."
        )
    loss = f"robustbench_lm.losses.adversarial(norm={measure.threat!r}, eps={format_eps(measure.eps or 0)})"
    text += f" Train a network on attacked examples, with {loss} as its loss."
    if view.manifest.datasets[condition.dataset].table:
        text += " Regularise an estimator more, or leave out the columns that attacks move most."
    source = given.get("data")
    if not source or view.manifest.protocol.bounds != (0, 1):
        return Statement("Train for this threat", text)
    dataset: Any = source
    if view.manifest.datasets[condition.dataset].train is None:
        kept = {
            key: given[key]
            for key in ("label", "ignore", "fixed", "integer", "continuous", "categorical")
            if given.get(key)
        }
        dataset = (
            {"path": given["train_data"], "test": source} if given.get("train_data") else {"path": source}
        )
        dataset |= kept
    flat = len(view.manifest.datasets[condition.dataset].input_shape) != 3
    config = {
        "dataset": dataset,
        "model": "mlp" if flat else "cnn-small",
        "methods": ["cross-entropy", "n-fgsm", "adversarial"],
    }
    config["evaluate"] = {
        "suite": "fast",
        "threats": {measure.threat: format_eps(measure.eps or 0)},
        "margins": [],
    }
    command = f"printf %s {shlex.quote(json.dumps(config))} > robust-training.yaml && run-bench robust-training.yaml"
    return Statement(
        "Train for this threat",
        f"{text} This study shows what that gains on your data, with a small network.",
        command,
    )


def _words(view: RunView) -> list[str]:
    """The run's command, with each option apart from its value. Empty unless it is that of an `eval`."""
    try:
        words = shlex.split(view.manifest.command)
    except ValueError:
        return []
    apart = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return apart if apart[:2] == ["run-bench", "eval"] else []


def _again(view: RunView, options: dict[str, str]) -> str:
    """The run's command with those options in place of its own. A flag has an empty value."""
    if not (options and (words := _words(view))):
        return ""
    dropped = {
        at + step
        for at, word in enumerate(words)
        if word in options
        for step in range(1 + bool(options[word]))
    }
    added = (word for pair in options.items() for word in pair if word)
    return shlex.join([*(word for at, word in enumerate(words) if at not in dropped), *added])
