"""`eval`: one loaded trial, which is done in this process and may have a time limit."""

import math
import time
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from torch import Tensor

from robustbench_lm.attacks import load_suite
from robustbench_lm.engines import InProcessEngine, Job, dispatch, find_devices
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation import Protocol
from robustbench_lm.loading.options import EvalOptions
from robustbench_lm.plugins import load_plugins
from robustbench_lm.results.destination import attempting, check_destination, path_key, run_folder
from robustbench_lm.results.folder import Run, read_run
from robustbench_lm.results.schema import CONDITION, Manifest, Row, Subject
from robustbench_lm.stats import near_chance
from robustbench_lm.store import DEFAULT_STORE, Record, Store, content_key
from robustbench_lm.study.commits import commits
from robustbench_lm.study.data_description import describe_loaded, identities
from robustbench_lm.study.jobs import is_done
from robustbench_lm.study.loaded import LoadedTrial, Source, loaded_trial, measure_loaded, seconds_to_attack
from robustbench_lm.study.manifest import protocol_metadata, versions
from robustbench_lm.study.progress import clock, progress_bar
from robustbench_lm.study.publish import Collector, publish
from robustbench_lm.study.reuse import with_evidence
from robustbench_lm.study.specs import Measurement
from robustbench_lm.threat_models import threat_name


def run_eval(
    wanted: EvalOptions,
    *,
    command: str,
    out: Path | None = None,
    store: Path | None = None,
    device: str = "auto",
    progress: bool = False,
) -> Run:
    """Measure the model that `wanted` names, and return what was written to the run folder."""
    deadline = wanted.time_limit and time.monotonic() + wanted.time_limit
    folder = run_folder(out, f"eval-{wanted.name}")
    # A folder that the user names is for one model after another. The default is named after a file's stem alone.
    files = [] if out else [path_key(file, folder) for file in (wanted.model, wanted.weights, wanted.data)]
    others = sorted({name for name, _ in wanted.threats}) + ["smoothed"] * bool(wanted.smooth)
    subject = Subject(kind="eval", key=content_key(Path(wanted.data).name, wanted.norm, files, *others))
    check_destination(folder, subject)
    with attempting(folder):
        evaluation = _Evaluation(wanted, device)
        record = evaluation.measure(Store.open(store or DEFAULT_STORE), deadline, progress=progress)
        return publish(evaluation.run(record, command, subject), folder)


def estimate_eval(
    wanted: EvalOptions, *, store: Path | None = None, device: str = "auto"
) -> tuple[int, float | None]:
    """The number of examples, and the seconds that `run_eval` would attack them: None if the store has the result."""
    evaluation, records = _Evaluation(wanted, device), Store.open(store or DEFAULT_STORE, create=False)
    trial = evaluation.trial
    stored = is_done(trial, records)
    return len(trial.index), None if stored else seconds_to_attack(trial, evaluation.inputs, records)


class _Evaluation:
    """The loaded model and examples, and their trial."""

    def __init__(self, wanted: EvalOptions, device: str) -> None:
        if not (wanted.eps or wanted.margins or wanted.threats):
            raise InputError("there is nothing to measure: give --eps, --threat or --margins")
        self.wanted, self.device = wanted, find_devices(device)[0]
        load_plugins(wanted.plugins)
        threats = defaultdict[str, set[float]](set)
        for name, levels in ((wanted.norm, wanted.eps), *wanted.threats):
            threats[threat_name(name)].update(levels)
        protocol = Protocol(
            load_suite(wanted.suite),
            {name: tuple(sorted(levels)) for name, levels in threats.items() if levels},
            (wanted.norm,) if wanted.margins else (),
            (-math.inf, math.inf),  # until the data is read
            certify=wanted.certify,
            exact_seconds=wanted.exact_seconds,
            smooth=wanted.smooth,
            draws=wanted.draws,
        )
        with located("--like"):
            like = read_run(wanted.like) if wanted.like else None
        schema = next(iter(like.manifest.datasets.values())).table if like else None
        source = Source(wanted, schema)
        self.inputs = inputs = source.load(self.device)
        protocol = protocol.keyed(inputs.test.input_shape)
        index = self._sample(like) if like else inputs.test.sample(wanted.examples)
        labels: Row = dict.fromkeys(CONDITION) | {
            "model": wanted.name,
            "method": wanted.name,
            "seed": wanted.seed,
        }
        labels["dataset"] = Path(wanted.data).resolve().stem
        attacks = Measurement(inputs.test.fingerprint, len(index), protocol, None, (), (), None)
        self.trial = loaded_trial(labels, source, inputs, attacks, index, self.device)

    def _sample(self, like: Run) -> Tensor:
        """The rows to attack: the fixed sample, starting with the examples that the run `like` has."""
        known, order = set(like.examples["content"].dropna()), self.inputs.test.sample(None)
        found = identities(
            self.inputs.test, order, self.inputs.test_data.examples, self.inputs.schema, like.manifest.format
        )
        shared = torch.tensor(found.filter(like="content").isin(known).any(axis=1).to_numpy())
        if not shared.any():
            raise InputError(f"--like: {self.wanted.like} records none of the examples of {self.wanted.data}")
        return torch.cat([order[shared], order[~shared]])[: self.wanted.examples or int(shared.sum())]

    def measure(self, records: Store, deadline: float | None, *, progress: bool) -> Record:
        """Get the result from the store, or make it as a job under the store's lock."""
        trial = self.trial
        if deadline and not is_done(trial, records):
            trial = replace(trial, key=content_key(trial.key, self.wanted.time_limit))

        def work(trial: LoadedTrial, store: Store, device: torch.device) -> None:
            with progress_bar("Attacking", len(trial.index), shown=progress) as advance:
                found = measure_loaded(trial, self.inputs, store, device, advance=advance, deadline=deadline)
            store.put("evaluations", trial.key, found)

        job = Job(partial(with_evidence, work), is_done, trial, one_thread=False)
        ((_, outcome),) = dispatch(InProcessEngine(records, self.device), [job])
        if not (record := records.get("evaluations", trial.key)):
            error = outcome.error_type(outcome.error or "its record is missing; run again")
            if outcome.traceback:
                error.add_note(outcome.traceback)
            raise error
        return record

    def run(self, record: Record, command: str, subject: Subject) -> Run:
        wanted, inputs, trial = self.wanted, self.inputs, self.trial
        data_name, protocol = trial.labels["dataset"], trial.measurement.protocol
        assert protocol
        index = trial.index[: len(record.arrays["examples/index"])]
        metadata, known, columns = describe_loaded(inputs, index, protocol)
        collector = Collector(identities={data_name: known})
        collector.add(trial.labels, record, pictures=True)
        notes = [*inputs.notes, *columns, *_chance_hint(record, len(inputs.classes))]
        if wanted.time_limit:
            notes.append(
                f"{len(index):,} of the {len(trial.index):,} examples were evaluated, each at full strength, within "
                f"the time limit of {clock(wanted.time_limit)}."
            )
        manifest = Manifest(
            kind="eval",
            name=wanted.name,
            command=command,
            subject=subject,
            config=to_jsonable_python(asdict(wanted)) | {"model_fingerprint": trial.behaviour},
            methods=[wanted.name],
            seeds=[wanted.seed],
            datasets={data_name: metadata},
            protocol=protocol_metadata(wanted.suite, protocol, [record.metadata], transfer=False),
            models={wanted.name: trial.identity} if trial.identity else {},
            commits=commits(Path.cwd()),
            versions=versions(),
            device=device_name(self.device),
            notes=notes,
        )
        return collector.run(manifest)


def _chance_hint(record: Record, classes: int) -> list[str]:
    """Give a note if balanced accuracy is near chance. It needs no statistical support: a first try is small."""
    prediction, label = (record.arrays[f"examples/{name}"] for name in ("prediction", "label"))
    accuracy = float(np.mean([(prediction[label == each] == each).mean() for each in np.unique(label)]))
    one_class = len(set(prediction.tolist())) == 1 < len(set(label.tolist()))
    if not near_chance(accuracy, classes) and not one_class:
        return []
    return [
        f"Balanced accuracy is {accuracy:.1%}, and chance is {1 / classes:.1%}. If the model is better than that, "
        "check the normalisation (--mean, --std), the class order (--classes) and that its weights were loaded."
    ]
