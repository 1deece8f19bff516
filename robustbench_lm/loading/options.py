"""The options of `eval`, which also say how a study loads a model."""

import re
from dataclasses import dataclass
from pathlib import Path

from robustbench_lm.data.table import TableOptions
from robustbench_lm.registry import components
from robustbench_lm.results.files import model_name
from robustbench_lm.threat import NormName


def model_file(reference: str) -> str | None:
    """The file in a reference to a model. `package.module:NAME`, `timm:NAME` and `hf:NAME` have none."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return source
    return None if re.match(r"[\w.]{2,}:", reference) else reference


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The options of `run-bench eval` that decide its result."""

    model: str
    data: str
    norm: NormName = "linf"
    eps: tuple[float, ...] = ()
    weights: Path | None = None
    weights_key: str | None = None
    data_root: Path | None = None
    label: str | None = None
    ignore: tuple[str, ...] = ()
    train_data: Path | None = None
    classes: str | None = None
    image_size: tuple[int, int] | None = None
    channels: int | None = None
    plugins: tuple[Path, ...] = ()
    suite: tuple[str, ...] = ("standard",)
    examples: int | None = None
    margins: bool = False
    certify: bool = False
    exact_seconds: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bounds: tuple[float, ...] = ()
    batch_size: int | None = None
    seed: int = 0
    fixed: tuple[str, ...] = ()
    integer: tuple[str, ...] = ()
    continuous: tuple[str, ...] = ()
    categorical: tuple[tuple[str, ...], ...] = ()
    surrogate: str | None = None
    surrogate_weights: Path | None = None
    time_limit: float | None = None
    like: Path | None = None
    threshold: float | None = None
    threats: tuple[tuple[str, tuple[float, ...]], ...] = ()
    draws: int | None = None
    smooth: float | None = None

    @property
    def declared(self) -> TableOptions:
        return TableOptions(
            self.label, self.ignore, self.fixed, self.integer, self.continuous, self.categorical
        )

    @property
    def name(self) -> str:
        return self.weights.stem if self.weights else model_name(self.model)

    @property
    def files(self) -> list[Path]:
        """The files that it names for the model and its surrogate."""
        named = (model_file(reference) for reference in (self.model, self.surrogate) if reference)
        return [Path(file) for file in (*named, self.weights, self.surrogate_weights) if file]

    @property
    def names_a_data_set(self) -> bool:
        """Whether `data` is a registered name. That wins over a folder of the same name, which is written ./NAME."""
        path, names = Path(self.data), components("dataset").keys() - {"files"}
        return self.data in names or not (path.exists() or path.suffix or path.name != self.data)
