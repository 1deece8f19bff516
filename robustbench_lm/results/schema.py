"""The columns of a run's tables, and the fields of its run.json."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, SupportsFloat

import pandas as pd
from pydantic import AfterValidator, BaseModel, Field

from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.store import content_key
from robustbench_lm.threat import NORMS, format_eps, threat_and_norm
from robustbench_lm.threat.columns import Schema

FORMAT = 2
Row = dict[str, Any]

#: What methods are compared within, what one method's seeds share, and what identifies one trial.
CONDITION = ["dataset", "model", "noise_type", "label_noise", "train_size"]
GROUP = [*CONDITION, "method"]
TRIAL = [*GROUP, "seed"]
#: What identifies one metric of a trial. A part that does not apply is empty.
METRIC = ["metric", "attack", "threat", "eps", "layer"]

_WHO = ["dataset", "model", "method", "label_noise", "train_size"]
_WHAT = ["metric", "attack", "norm", "eps"]
_WHERE = ["noise_type", "layer"]
_VERDICT = ["baseline", "difference", "low", "high", "p", "verdict", "seeds", "note"]
_MEMORISATION = ["right_label_accuracy", "wrong_label_accuracy", "wrong_label_corrected"]
_ROBUST_CURVES = ["robust_accuracy", "train_robust_accuracy"]
CHECKPOINTS = ("last", "selected")
#: The columns of examples.csv.gz that a training with validation has at both checkpoints.
BY_CHECKPOINT = [
    f"{checkpoint}_{name}" for checkpoint in CHECKPOINTS for name in ("prediction", "margin_upper")
]
#: Written only where they hold something.
OPTIONAL_COLUMNS = (
    "name",
    "content",
    "adversarial_prediction",
    "architecture",
    *_MEMORISATION,
    *_ROBUST_CURVES,
)
OPTIONAL_COLUMNS += ("scored_by", "format_1_content", "groups", *BY_CHECKPOINT)
COLUMNS = {
    "results": [*_WHO, "seed", *_WHAT, "value", "n", "status", *_WHERE, "architecture", "threat"],
    "summary": [*_WHO, *_WHAT, "mean", "low", "high", "seeds", "failed", "warnings", *_WHERE, "threat"],
    "comparisons": [*_WHO, *_WHAT, *_VERDICT, *_WHERE, "threat"],
    "pairwise": [*_WHO, *_WHAT, *_VERDICT, *_WHERE, "threat"],
    "examples": [
        *(*_WHO, "seed", "norm", "index", "label", "prediction"),
        *("margin_lower", "margin_estimate", "margin_upper", "noise_type", "name", "content"),
        *("adversarial_prediction", "format_1_content", "threat", "groups", *BY_CHECKPOINT),
    ],
    "training_examples": [*TRIAL, "index", "label", "given_label", "mean_margin", "source"],
    "history": [
        *(*_WHO, "seed", "step", "loss", "train_accuracy", "validation_score", "noise_type"),
        *(*_MEMORISATION, *_ROBUST_CURVES),
    ],
    "tuning": [*_WHO, "settings", "score", "trainings", "chosen", "noise_type", "scored_by"],
}

#: The metrics that a training with validation has at both checkpoints, and their names there.
AT_CHECKPOINTS = {
    metric: {checkpoint: f"{checkpoint}_{metric.removeprefix('clean_')}" for checkpoint in CHECKPOINTS}
    for metric in ("clean_accuracy", "robust_accuracy", "balanced_accuracy")
}
_OF_CHECKPOINT = {
    name: (metric, at) for metric, names in AT_CHECKPOINTS.items() for at, name in names.items()
}

#: The accuracy on a further test set, which the column `threat` names.
TEST_SET = "test_set_accuracy"
#: The metrics that get a verdict in every run, with +1 where more is better.
DIRECTION = {
    "clean_accuracy": 1,
    "last_accuracy": 1,
    "selected_accuracy": 1,
    "robust_accuracy": 1,
    "last_robust_accuracy": 1,
    "selected_robust_accuracy": 1,
    "certified_accuracy": 1,
    "gaussian_accuracy": 1,
    "corrupted_accuracy": 1,
    TEST_SET: 1,
    "median_margin": 1,
    "memorised_noise": -1,
    "angular_margin": 1,
    "intra_class_angle": -1,
    "inter_class_angle": 1,
    "verification_accuracy": 1,
    "verification_auc": 1,
}
#: Every metric that a study records without the registry. No registered metric may have one of these names.
RECORDED = {
    *DIRECTION,
    "median_margin_estimate",
    "median_margin_lower",
    "layer_margin",
    "normalised_layer_margin",
}
RECORDED |= {
    "realised_noise",
    "train_seconds",
    "train_steps",
    "peak_memory_mb",
    "single_draw_accuracy",
    "abstention_rate",
}
RECORDED |= set(AT_CHECKPOINTS["balanced_accuracy"].values())

TEXT_COLUMNS = {"dataset", "model", "method", "metric", "attack", "norm", "status", "noise_type", "layer"}
TEXT_COLUMNS |= {"warnings", "baseline", "verdict", "note", "settings", "name", "content"}
TEXT_COLUMNS |= {"architecture", "source", "scored_by", "format_1_content", "threat", "groups"}
WHOLE_COLUMNS = {
    "train_size",
    "seed",
    "n",
    "seeds",
    "failed",
    "index",
    "label",
    "prediction",
    "step",
    "trainings",
}
WHOLE_COLUMNS |= {"chosen", "given_label", "adversarial_prediction", "last_prediction", "selected_prediction"}


class DatasetMetadata(BaseModel):
    """One data set of a run. `test` and `sample` are fingerprints of the test split and the attacked rows."""

    train: str | None
    test: str
    sample: str
    examples: int
    train_size: int | None
    input_shape: list[int]
    classes: list[str]
    eps_unit: str
    batch_size: int | None = None  # of the attacks
    class_sizes: list[int] = []  # in the whole test split, by label
    table: Schema | None = None


class AttackMetadata(BaseModel):
    """One entry of the suite. `spec` has the attack's `name`, `version` and `settings`, defaults included."""

    name: str
    spec: dict[str, Any]
    role: str
    norms: list[str]
    share: float
    minimum_norm: bool
    gradient_free: bool
    shipped_in: str | None = None  # the shipped suite that lists it
    given: list[str] = []  # the settings that the suite spells out
    ran: bool = True

    def keyed(self) -> dict[str, Any]:
        """The fields that decide what the attack does."""
        return self.model_dump(exclude={"shipped_in", "given", "ran"})


class ThreatMetadata(BaseModel):
    """What the report and the gate know of a threat. The fields are those of `ThreatModel`."""

    title: str
    level_format: str = "level {}"
    unit: str = "level"
    description: str = ""
    version: str = "1"
    exhaustive: bool = False
    searches: bool = False
    members: list[str] = []

    def level(self, level: float) -> str:
        return self.level_format.replace("{}", format_eps(level))


NORM_THREATS = {
    name: ThreatMetadata(title=title, level_format="ε = {}", unit="budget ε", searches=True)
    for name, title in (("linf", "L∞"), ("l2", "L2"), ("l1", "L1"))
}


class ProtocolMetadata(BaseModel):
    """How the models were attacked. `attacks` is None where only their fingerprint is known."""

    suite: list[str]
    suite_fingerprint: str
    threats: dict[str, list[float]]
    margins: list[str]
    bounds: tuple[float, float] = (0.0, 1.0)
    attacks: list[AttackMetadata] | None = None
    suite_versions: dict[str, int] = {}  # of the shipped suites
    evaluator_version: int = 1
    transfer: bool = False
    exact_seconds: float | None = None
    #: The threats that are no norm.
    described: dict[str, ThreatMetadata] = {}
    smooth: float | None = None
    draws: int | None = None
    #: The fingerprint of each further test set.
    test_sets: dict[str, str] = {}
    #: Whether some evaluation went on from a stored one, and so may not be repeated to the last example.
    extended: bool = False

    def threat(self, name: str) -> ThreatMetadata:
        return NORM_THREATS.get(name) or self.described.get(name) or ThreatMetadata(title=name)

    @property
    def means(self) -> dict[str, list[str]]:
        """The threats that are means, with their members."""
        return {name: threat.members for name, threat in self.described.items() if threat.members}

    def as_listed(self) -> list[AttackMetadata]:
        """The attacks under the names that their files give them. One whose name was taken got its file's added."""
        endings = "|".join(re.escape(f"-{PurePath(name).stem}") for name in self.suite)
        return [
            entry
            if entry.shipped_in
            else entry.model_copy(update={"name": re.sub(f"({endings})$", "", entry.name)})
            for entry in self.attacks or ()
        ]

    def fingerprint(self, batch_size: int | None) -> str:
        """Compute `suite_fingerprint`. `batch_size` is None for the default."""
        entries = {"entries": [entry.keyed() for entry in self.attacks or ()]}
        exact = [] if self.exact_seconds is None else [self.exact_seconds]
        return content_key(entries, batch_size, self.evaluator_version, self.transfer, *exact)


class Subject(BaseModel):
    """What a folder holds the results of. `key` is a digest of which config file, or which data and norm."""

    kind: Literal["study", "eval", "merged", "baseline"]
    name: str = ""
    key: str | None = None


@dataclass(frozen=True)
class Gaps:
    """What a run's records cannot tell."""

    #: Equal fingerprints in `models` are no proof of equal models.
    partial_fingerprints: bool = False
    #: The warning codes that its audit did not look for.
    warnings_not_sought: tuple[str, ...] = ()
    #: Gradients that fool the textbook attacks may have fooled its worst case too.
    trusts_gradients: bool = False


def with_threat(row: Row) -> Row:
    """The row with both of the columns that name its threat, from either."""
    return row | threat_and_norm(row.get("threat") or row.get("norm"))


class Manifest(BaseModel):
    """The contents of run.json.

    A warning has a trial's columns with `sign`, `message`, `threat`, `norm` and `eps`, and a failure with `reason`.
    """

    format: int = FORMAT
    kind: Literal["run", "eval"]
    name: str
    command: str
    config: dict[str, Any]
    methods: list[str]  # the first is the baseline
    seeds: list[int]
    datasets: dict[str, DatasetMetadata]
    protocol: ProtocolMetadata
    versions: dict[str, str]
    device: str
    notes: list[str] = []
    warnings: list[Annotated[Row, AfterValidator(with_threat)]] = []
    failures: list[Row] = []
    #: By method, a fingerprint of the models that were measured.
    models: dict[str, str] = {}
    #: The methods of a study that were loaded and not trained, each with the seeds for which it has a model.
    loaded: dict[str, list[int]] = {}
    #: The registered metrics that get a verdict in this run, as in `DIRECTION`.
    directions: dict[str, int] = {}
    #: By method, what a reader must know to compare it fairly. Each continues a sentence that starts with its name.
    remarks: dict[str, list[str]] = {}
    #: The git commit of `robustbench-lm` and of the user's `project`, where there is one.
    commits: dict[str, str] = {}
    #: By name, the first line of the docstring of each loss that a plug-in registered.
    descriptions: dict[str, str] = {}
    subject: Subject | None = None
    gaps: Annotated[Gaps, Field(exclude=True)] = Gaps()

    def without_paths(self) -> "Manifest":
        """The manifest with no absolute path in any text."""
        return Manifest.model_validate(_without_paths(self.model_dump()))


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_paths, value))
    return without_absolute_paths(value) if isinstance(value, str) else value


def first_columns(name: str) -> list[str]:
    """The columns with which that table's file starts, whatever else it has."""
    return [column for column in COLUMNS[name] if column not in (*OPTIONAL_COLUMNS, "threat")]


def table(name: str, content: Iterable[Row] | pd.DataFrame = ()) -> pd.DataFrame:
    """Make a frame with that table's columns and types, just as it is when read back."""
    frame = content if isinstance(content, pd.DataFrame) else pd.DataFrame(list(content))
    frame = frame.reindex(columns=COLUMNS[name]).astype(_types(name)).reset_index(drop=True)
    if "threat" in frame:  # as `with_threat`
        frame["threat"] = threat = frame["threat"].where(frame["threat"].notna(), frame["norm"])
        frame["norm"] = threat.where(threat.isin(NORMS))
    return frame


def _types(name: str) -> dict[str, Any]:
    return {
        c: object if c in TEXT_COLUMNS else "Int64" if c in WHOLE_COLUMNS else float for c in COLUMNS[name]
    }


def metric_and_checkpoint(name: str) -> tuple[str, str | None]:
    """Split a name such as `last_accuracy`. The checkpoint is None for a metric that names none."""
    return _OF_CHECKPOINT.get(name, (name, None))


def is_share(metric: str) -> bool:
    """Whether the metric is a fraction between 0 and 1."""
    return metric.endswith(("_accuracy", "_auc", "_noise")) or metric in (
        "calibration_error",
        "abstention_rate",
    )


def rows(frame: pd.DataFrame) -> list[Row]:
    """The frame's rows with None for every empty cell, so that they can be compared and used as keys."""
    columns, cells = list(frame), frame.to_numpy(object, copy=True)
    cells[pd.isna(cells)] = None
    return [dict(zip(columns, row, strict=True)) for row in cells.tolist()]


def key(row: Mapping[str, Any], columns: Iterable[str]) -> tuple[Any, ...]:
    return tuple(row.get(column) for column in columns)


def metric_row(metric: str, value: SupportsFloat, **where: Any) -> Row:
    """One row of results.csv, without the trial's columns."""
    return {"metric": metric, "value": float(value), **where}
