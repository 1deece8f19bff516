"""Hand each trial's history to loggers as it trains. Nothing here enters a key."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from robustbench_lm.config import Choice
from robustbench_lm.errors import describe, missing_extra, user_code
from robustbench_lm.hooks import Hook
from robustbench_lm.registry import Spec, component, register
from robustbench_lm.results.files import file_name
from robustbench_lm.results.schema import Row
from robustbench_lm.store import content_key
from robustbench_lm.study.specs import Trial

_KEYWORDS = ("trial", "name", "folder", "stored")
_OUR_EVENTS = ".run-bench"
_log = logging.getLogger(__name__)


@register.tracker("tensorboard")
class TensorBoard:
    """Writes each trial's history under tensorboard/METHOD/seedN in the run folder. Needs the extra."""

    def __init__(self) -> None:
        if not find_spec("tensorboard"):
            raise missing_extra("tensorboard", "tensorboard", "tensorboard")
        self.writer: Any = None

    def __call__(self, row: Row, *, name: str, folder: Path) -> None:
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            place = folder / "tensorboard" / name
            for earlier in place.glob(f"events.out.tfevents.*{_OUR_EVENTS}"):
                earlier.unlink()
            self.writer = SummaryWriter(str(place), filename_suffix=_OUR_EVENTS)
        for column, value in row.items():
            if column != "step" and value is not None:
                self.writer.add_scalar(column, value, row["step"])
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def trackers(choices: Sequence[Choice]) -> tuple[Spec, ...]:
    """Resolve the config's loggers, and check that each can be built and called."""
    specs = tuple(component("tracker", choice.name).resolve(choice.settings) for choice in choices)
    for spec in specs:
        with user_code(spec.name):
            _close(_built(spec))
    return specs


def _built(spec: Spec) -> Hook:
    return Hook(spec.build(), "a tracker", _KEYWORDS, positional=("row",), unnamed=_KEYWORDS)


def _close(tracker: Hook) -> None:
    if close := getattr(tracker.function, "close", None):
        close()


@dataclass(frozen=True)
class Tracking:
    """The loggers of one training. `trials` has the labels of each trial that uses it, by the trial's name."""

    specs: tuple[Spec, ...]
    folder: Path
    trials: dict[str, Row]

    @contextmanager
    def opened(self, *, stored: bool = False) -> Iterator[Callable[[Row], None]]:
        """Yield the function that logs a row. A logger that fails is dropped with a warning, and training goes on."""
        working: dict[tuple[int, str], Hook] = {}

        @contextmanager
        def guarded(number: int, name: str) -> Iterator[None]:
            try:
                yield
            except (Exception, SystemExit) as error:
                working.pop((number, name), None)
                tracker = self.specs[number].name
                _log.warning("Warning: the tracker %s failed on %s: %s", tracker, name, describe(error))

        def log(row: Row) -> None:
            for (number, name), tracker in list(working.items()):
                with guarded(number, name):
                    tracker(
                        dict(row), trial=dict(self.trials[name]), name=name, folder=self.folder, stored=stored
                    )

        for number, spec in enumerate(self.specs):
            for name in self.trials:
                with guarded(number, name):
                    working[number, name] = _built(spec)
        try:
            yield log
        finally:
            for key, tracker in list(working.items()):
                with guarded(*key):
                    _close(tracker)

    def replay(self, history: Sequence[Row]) -> None:
        """Log the history of a training that is in the store."""
        if history:
            with self.opened(stored=True) as log:
                for row in history:
                    log(row)


UNTRACKED = Tracking((), Path(), {})


def trackings(specs: tuple[Spec, ...], folder: Path, trials: Sequence[Trial]) -> dict[str, Tracking]:
    """The tracking of each trial's training, by the training's key."""
    found: dict[str, Tracking] = {}
    for name, trial in zip(_names(trials), trials, strict=True) if specs else ():
        found.setdefault(trial.training.key, Tracking(specs, folder.resolve(), {})).trials[name] = (
            trial.labels
        )
    return found


def _names(trials: Sequence[Trial]) -> Iterator[str]:
    """Name each trial METHOD/seedN, with whichever other labels differ within the study between the two."""
    columns = ("dataset", "model", "noise_type", "label_noise", "train_size")
    varying = [column for column in columns if len({trial.labels[column] for trial in trials}) > 1]
    taken = set()
    for labels in (trial.labels for trial in trials):
        parts = [
            labels["method"],
            *(f"{column}={labels[column]}" for column in varying),
            f"seed{labels['seed']}",
        ]
        name = "/".join(map(file_name, parts))
        name += f"_{content_key(labels)[:8]}" if name.lower() in taken else ""
        taken.add(name.lower())
        yield name
