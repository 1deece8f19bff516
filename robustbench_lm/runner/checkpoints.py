"""The trained models in a run folder."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from robustbench_lm.models.checkpoint import save_checkpoint
from robustbench_lm.plan import Plan
from robustbench_lm.runner.output import file_name
from robustbench_lm.store import Store, content_key, write_atomically, writing
from robustbench_lm.trial import Trial

#: What the last run wrote, to tell its files from users' own and to spare writing them again.
_INDEX = ".written.json"
_FORMAT = 1


def save_checkpoints(plan: Plan, trials: Sequence[Trial], store: Store, folder: Path) -> None:
    """One file per trained model. Those of an earlier run here go, since no table describes them any more."""
    earlier, index = _untouched(folder), {}
    for name, trial in _named(trials):
        training, dataset = trial.training, trial.labels["dataset"]
        classes, origin = plan.datasets[dataset].classes, plan.origins[dataset]
        facts = store.facts("trainings", training.key)
        if facts is None or "failure" in facts:
            continue
        source = content_key(training.key, facts.get("weights"), classes, origin)
        if earlier.get(name) != source:
            if not (record := store.get("trainings", training.key)):
                continue
            weights = record.under(f"{training.checkpoint}/")
            save_checkpoint(
                folder / name, training.model, training.data.input_shape, classes, weights, origin
            )
        index[name] = {"source": source, "stamp": _stamp(folder / name)}
    with writing(folder):
        for name in earlier.keys() - index.keys():
            (folder / name).unlink(missing_ok=True)
    if index or earlier:
        write_atomically(folder / _INDEX, json.dumps({"format": _FORMAT, "files": index}).encode())


def _named(trials: Sequence[Trial]) -> Iterator[tuple[str, Trial]]:
    taken: set[str] = set()
    for trial in trials:
        labels, training = trial.labels, trial.training
        noise = f"{labels['noise_type']}{labels['label_noise']:g}" if labels["label_noise"] else "clean"
        parts = [labels["dataset"], labels["model"], labels["method"], noise]
        name = "_".join(map(file_name, [*parts, f"n{labels['train_size']}", f"seed{training.seed}"]))
        name += f"_{training.key[:8]}" if name.lower() in taken else ""
        taken.add(name.lower())
        yield f"{name}.safetensors", trial


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _untouched(folder: Path) -> dict[str, Any]:
    """The source of each file that is still as the last run left it."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        files = index["files"] if index["format"] == _FORMAT else {}
        return {
            path.name: files[path.name]["source"]
            for path in folder.glob("*.safetensors")
            if path.name in files and files[path.name]["stamp"] == _stamp(path)
        }
    except (OSError, ValueError, KeyError, TypeError):
        return {}
