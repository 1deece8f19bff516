"""The keys of a benchmark config. Components' own settings are checked by the registry."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic import field_validator as on_field
from pydantic import model_validator as on_model

from robustbench_lm.config.settings import Settings, Several, validate
from robustbench_lm.config.training import TrainSettings
from robustbench_lm.errors import InputError, located
from robustbench_lm.threat import NORMS, NormName, check_eps

Rate = Annotated[float, Field(ge=0, le=1)]
Grid = dict[str, Annotated[Several[Any], Field(min_length=1)]]


def gather_settings(given: Any, own_keys: set[str], *, under: str = "settings") -> Any:
    """Move the keys that belong to a component under the key `under`."""
    if not isinstance(given, Mapping):
        return given
    rest = {key: value for key, value in given.items() if key not in own_keys}
    own = {key: value for key, value in given.items() if key in own_keys}
    return {**own, under: {**own.get(under, {}), **rest}}


class Choice(Settings):
    """A model or data set: `cnn-small`, or `{name: mlp, width: 64}`."""

    name: str
    settings: dict[str, Any] = {}

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else gather_settings(given, set(cls.model_fields))


def _as_files(given: Any) -> Any:
    """Expand `{path: FILE}`, or a name that can only be a path, into the data set `files`."""
    given = {"name": given} if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        return given
    name = given.get("name")
    if name is None and "path" in given:
        return {**given, "name": "files"}
    if (
        isinstance(name, str)
        and "path" not in given
        and re.search(r"[/\\]|\.(npz|[ct]sv|parquet|pq)$", name.lower())
    ):
        return {**given, "name": "files", "path": name}
    return given


class Method(Settings):
    """One row of the comparison: a loss with its settings, or a `Loading`.

    `regimes: false` keeps it to the main condition.
    """

    loss: str | None = None
    settings: dict[str, Any] = {}
    train: dict[str, Any] = {}
    sweep: Grid = {}
    tune: Several[Grid] = ()
    regimes: bool = True

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"loss": given} if isinstance(given, str) else gather_settings(given, set(cls.model_fields))


_SEED = re.compile(r"\{seed(:0\dd)?\}")


def _joined(names: Any) -> Any:
    """Write a list of classes, or their output numbers, as --classes takes them."""
    if isinstance(names, Mapping):
        names = [f"{name}={number}" for name, number in names.items()]
    return ",".join(map(str, names)) if isinstance(names, list | tuple) else names


PerChannel = Annotated[
    tuple[float, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
]


class Loading(Settings):
    """A method whose models were trained elsewhere. Its keys are options of `eval`, in which `{seed}` is filled in."""

    model: str
    weights: str | None = None
    weights_key: str | None = None
    mean: PerChannel = ()
    std: PerChannel = ()
    classes: Annotated[str | None, BeforeValidator(_joined)] = None
    threshold: float | None = None
    surrogate: str | None = None
    surrogate_weights: str | None = None

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {key: str(value) if isinstance(value, PurePath) else value for key, value in given.items()}

    def seeds(self, of_study: Sequence[int]) -> Sequence[int]:
        """The seeds for which it has a model. A single model counts once, under the study's first."""
        varies = _SEED.search(f"{self.model} {self.weights} {self.weights_key}")
        return of_study if varies else of_study[:1]

    def at(self, seed: int) -> Self:
        texts = {key: value for key, value in self if isinstance(value, str)}
        return self.model_copy(
            update={key: _SEED.sub(lambda found: found[0].format(seed=seed), t) for key, t in texts.items()}
        )


class AsymmetricNoise(Settings):
    """At each rate, that share of a class in `map` gets the label that it maps to."""

    rates: Several[Rate]
    map: Annotated[dict[int | str, int | str], Field(min_length=1)]


class LabelFile(Settings):
    """Training labels from the named columns of a CSV file, one condition per column."""

    path: str
    columns: Several[str]


def _size(value: float) -> float:
    if value == 1 or (value > 1 and value % 1):
        raise ValueError(f"give a count of examples or a fraction below 1, not {value:g}")
    return value


Size = Annotated[PositiveFloat, AfterValidator(_size)]


class MatrixFile(Settings):
    """A CSV file whose row i holds the share of class i that gets each label."""

    path: str

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class Regimes(Settings):
    """The conditions that are trained beside the clean, full-data one. Any other key is a registered regime's name."""

    label_noise: Several[Rate] = ()
    asymmetric_noise: AsymmetricNoise | None = None
    label_file: LabelFile | None = None
    train_size: Several[Size] = ()
    noise_train_size: Size | None = None
    cross: bool = False
    instance_noise: Several[Rate] = ()
    transition_noise: Several[MatrixFile] = ()
    imbalance: Several[Annotated[float, Field(ge=1)]] = ()
    registered: dict[str, Any] = {}

    @classmethod
    def expand(cls, given: Any) -> Any:
        return gather_settings(given, set(cls.model_fields), under="registered")


class ValidationSettings(Settings):
    """The split that is held out of the training examples, and what it decides.

    It is a `fraction` of each condition's own examples, or so many `examples` set aside before any subset is drawn.
    """

    fraction: Annotated[float, Field(gt=0, lt=1)] | None = 0.2
    examples: PositiveInt | None = None
    labels: Literal["noisy", "clean"] = "noisy"
    checkpoint: Literal["last", "selected"] = "last"

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"fraction": None, **given} if isinstance(given, Mapping) and given.get("examples") else given

    @on_model(mode="after")
    def _has_one_size(self) -> Self:
        if (self.fraction is None) == (self.examples is None):
            raise ValueError("give either fraction or examples")
        return self

    def kept(self, size: int) -> int:
        """How many of a whole training split's examples are left to train on."""
        return round(size * (1 - self.fraction)) if self.fraction else size - (self.examples or 0)


class TuningSettings(Settings):
    """How the methods' `tune` grids are searched. `tune` here is added to every method's grid.

    Without a `metric`, each condition is tuned on that of its verdict.
    """

    budget: PositiveInt | None = None
    metric: Literal["accuracy", "balanced_accuracy", "robust_accuracy", "median_margin"] | None = None
    eps: PositiveFloat | None = None
    train_size: Size | None = None
    tune: Grid = {}


class _Levels(Settings):
    levels: Annotated[Several[float], AfterValidator(lambda given: tuple(sorted(given)))]


class Threats(Settings):
    """The levels at which robust accuracy is measured. Any key but the norms is a registered threat's name."""

    linf: Several[float] = ()
    l2: Several[float] = ()
    l1: Several[float] = ()
    registered: dict[str, tuple[float, ...]] = {}

    @classmethod
    def expand(cls, given: Any) -> Any:
        given = gather_settings(given, set(cls.model_fields), under="registered")
        for name, levels in given["registered"].items() if isinstance(given, Mapping) else ():
            with located(f"evaluate.threats.{name}"):
                given["registered"][name] = validate(_Levels, {"levels": levels}).levels
        return given

    @on_field(*NORMS)
    @classmethod
    def _check(cls, values: tuple[float, ...], info: Any) -> tuple[float, ...]:
        for eps in values:
            check_eps(eps, info.field_name)
        return tuple(sorted(values))

    def by_norm(self) -> dict[str, tuple[float, ...]]:
        return {norm: getattr(self, norm) for norm in NORMS if getattr(self, norm)}


class PairsFile(Settings):
    """An LFW-style list of pairs, and the folder that holds the images."""

    file: str
    images: str


Measure = Literal["features", "verification", "layer-margins"]


def _as_text(path: Any) -> Any:
    return str(path) if isinstance(path, PurePath) else path


def default_batch_size(input_shape: Sequence[int]) -> int:
    """The attacks' default batch size. It changes results, so it depends on the input and not on the machine."""
    return max(8, min(256, 2**21 // math.prod(input_shape)))


class EvaluateSettings(Settings):
    """What is measured on each trained model."""

    suite: Annotated[Several[str], Field(min_length=1)] = ("textbook", "standard")
    threats: Threats = Threats(linf=(0.05, 0.1), l2=(1, 2))
    margins: Several[NormName] = ("l2",)
    examples: PositiveInt | None = 500
    cells: Literal["all", "clean"] = "all"
    transfer: bool = True
    batch_size: PositiveInt | None = None
    measures: Several[Measure] = ("features", "verification", "layer-margins")
    metrics: Several[Choice] = ()
    gaussian_noise: Several[PositiveFloat] = ()
    pairs: PairsFile | None = None
    certify: bool = False
    exact_seconds: PositiveFloat | None = None
    smooth: PositiveFloat | None = None
    draws: PositiveInt | None = None
    #: Further test data by name: a file or folder.
    test_sets: dict[Annotated[str, BeforeValidator(str)], Annotated[str, BeforeValidator(_as_text)]] = {}

    @property
    def levels(self) -> dict[str, tuple[float, ...]]:
        """Every threat that is asked for, with its levels. `gaussian_noise` asks for the threat `gaussian`."""
        found = self.threats.by_norm() | self.threats.registered
        found["gaussian"] = tuple(sorted({*found.get("gaussian", ()), *self.gaussian_noise}))
        return {name: levels for name, levels in found.items() if levels}


def named_methods(given: Any) -> Any:
    """Turn one loss, or a plain list of them, into methods that are named after them."""
    names = [given] if isinstance(given, str) else given
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names)
    if isinstance(given, Mapping):
        return {str(name): method for name, method in given.items()}
    return given


class Config(Settings):
    """A whole benchmark."""

    name: str = "benchmark"
    description: str = ""
    plugins: Several[str] = ()
    dataset: Annotated[Several[Annotated[Choice, BeforeValidator(_as_files)]], Field(min_length=1)]
    #: Names to show for the classes, in label order: one list, or a list for each data set by its name.
    class_names: dict[str, tuple[str, ...]] | tuple[str, ...] = ()
    model: Annotated[Several[Choice], Field(min_length=1)] = (Choice(name="cnn-small"),)
    train: TrainSettings = TrainSettings()
    methods: Annotated[dict[str, Method], Field(min_length=1)]
    regimes: Regimes = Regimes()
    seeds: Annotated[Several[NonNegativeInt], Field(min_length=1)] = (0, 1, 2)
    validation: ValidationSettings | None = None
    tuning: TuningSettings = TuningSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    track: Several[Choice] = ()

    @classmethod
    def expand(cls, given: Any) -> Any:
        """Make `mlp` the default model for a table, since the usual default needs images."""
        if not isinstance(given, Mapping):
            return given
        if "label" in given:
            raise InputError("`label` goes inside `dataset`, as in dataset: {path: table.csv, label: NAME}")
        listed = given.get("dataset")
        sources = map(_as_files, listed if isinstance(listed, list) else [listed])
        paths = [str(source.get("path")).lower() for source in sources if isinstance(source, Mapping)]
        return (
            {"model": "mlp", **given}
            if any(path.endswith((".csv", ".tsv", ".parquet", ".pq")) for path in paths)
            else given
        )

    @on_field("name", mode="before")
    @classmethod
    def _name_as_text(cls, name: Any) -> Any:
        return name if isinstance(name, list | dict | None) else str(name)

    @on_field("description", mode="before")
    @classmethod
    def _blank_description(cls, text: Any) -> Any:
        return "" if text is None else text

    @on_field("class_names", mode="before")
    @classmethod
    def _class_names_as_text(cls, given: Any) -> Any:
        def as_text(names: Any) -> list[str]:
            if not isinstance(names, list | tuple) or any(
                isinstance(name, list | dict | None) for name in names
            ):
                raise ValueError("give a list of names in label order, or such a list for each data set")
            return list(map(str, names))

        return (
            {str(k): as_text(v) for k, v in given.items()} if isinstance(given, Mapping) else as_text(given)
        )

    @on_field("methods", mode="before")
    @classmethod
    def _name_methods(cls, given: Any) -> Any:
        return named_methods(given)

    @on_model(mode="after")
    def _parts_agree(self) -> Self:
        baseline, method = next(iter(self.methods.items()))
        if not method.regimes:
            raise ValueError(f"methods.{baseline}: the baseline is needed in every regime")
        if self.tuning.eps and self.tuning.metric not in (None, "robust_accuracy"):
            raise ValueError("tuning.eps goes with tuning.metric: robust_accuracy")
        if (self.tuning.eps or self.tuning.metric == "robust_accuracy") and not self.evaluate.levels:
            raise ValueError("tuning.metric: robust_accuracy needs at least one eps in evaluate.threats")
        return self
