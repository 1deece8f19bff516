"""Measure one model that the user brings, and write a run folder."""

import math
import time
import uuid
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from torch import Tensor

from robustbench_lm.attacks import load_suite
from robustbench_lm.attacks.suite import keyed_suite
from robustbench_lm.engines import InProcessEngine, Job, dispatch, find_devices
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation import Protocol
from robustbench_lm.evaluation.blocks import Unfinished
from robustbench_lm.evaluation.evaluator import estimate_seconds
from robustbench_lm.plugins import load_plugins
from robustbench_lm.results.destination import attempting, check_destination, path_key, run_folder
from robustbench_lm.results.folder import Run, read_run
from robustbench_lm.results.schema import Manifest, Subject
from robustbench_lm.single.identity import model_fingerprint, model_identity
from robustbench_lm.single.inputs import load_inputs
from robustbench_lm.single.options import EvalOptions
from robustbench_lm.stats import near_chance
from robustbench_lm.store import DEFAULT_STORE, Record, Store, content_key
from robustbench_lm.study.commits import commits
from robustbench_lm.study.data_description import dataset_metadata, identities, range_unit
from robustbench_lm.study.manifest import protocol_metadata, versions
from robustbench_lm.study.measure import measure
from robustbench_lm.study.progress import clock, progress_bar
from robustbench_lm.study.publish import Collector, publish
from robustbench_lm.study.reuse import reject_changed, with_evidence
from robustbench_lm.study.specs import Measurement
from robustbench_lm.threat import check_bounds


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
    subject = Subject(kind="eval", key=content_key(Path(wanted.data).name, wanted.norm, files))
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
    sample = evaluation.test.take(evaluation.index)
    if evaluation.stored(records, evaluation.key):
        return len(sample), None
    inputs, unfinished = evaluation.inputs, Unfinished(records, evaluation.key)
    return len(sample), estimate_seconds(
        inputs.model, sample, evaluation.protocol, unfinished, description=inputs.description
    )


@dataclass(frozen=True)
class _Subject:
    key: str
    measurement: Measurement


class _Evaluation:
    """The loaded model and examples, their protocol, and the key of their result."""

    def __init__(self, wanted: EvalOptions, device: str) -> None:
        if not (wanted.eps or wanted.margins):
            raise InputError("there is nothing to measure: give --eps, --margins or both")
        self.wanted, self.device = wanted, find_devices(device)[0]
        load_plugins(wanted.plugins)
        bounds = check_bounds(wanted.bounds) if wanted.bounds else None
        protocol = Protocol(
            load_suite(wanted.suite),
            {wanted.norm: tuple(sorted(set(wanted.eps)))} if wanted.eps else {},
            (wanted.norm,) if wanted.margins else (),
            (-math.inf, math.inf),  # until the data is read
            certify=wanted.certify,
            exact_seconds=wanted.exact_seconds,
        )
        with located("--like"):
            like = read_run(wanted.like) if wanted.like else None
        schema = next(iter(like.manifest.datasets.values())).table if like else None
        self.inputs = inputs = load_inputs(wanted, bounds, schema, self.device)
        self.schema = inputs.encoding.schema if inputs.encoding else None
        self.test, data = inputs.test, inputs.test_data
        self.protocol = replace(
            protocol,
            suite=keyed_suite(protocol.suite, self.test.input_shape),
            bounds=data.bounds,
            batch_size=inputs.batch_size,
            constraints=inputs.encoding.constraints() if inputs.encoding else None,
        )
        self.index = self._sample(like) if like else self.test.sample(wanted.examples)
        batch_size = self.protocol.batch_size_for(self.test.input_shape)
        self.identity = model_identity(inputs.model, inputs.description, self.test, batch_size, self.device)
        self.behaviour = model_fingerprint(
            inputs.model, inputs.description, self.test.take(self.index), data.bounds, batch_size, self.device
        )
        self.measurement = Measurement(
            self.test.fingerprint, len(self.index), self.protocol, None, (), (), None
        )
        chosen: list[object] = [self.index.numpy()] if wanted.like else []
        chosen += [self.schema] if self.schema else []
        model = self.identity or uuid.uuid4().hex
        self.key = content_key(model, self.behaviour, self.measurement.key, wanted.seed, *chosen)

    def stored(self, records: Store, key: str) -> Record | None:
        """The stored result, unless a plug-in attack has changed since."""
        reject_changed(records, "evaluations", [_Subject(key, self.measurement)])
        return records.get("evaluations", key)

    def _sample(self, like: Run) -> Tensor:
        """The rows to attack: the fixed sample, starting with the examples that the run `like` has."""
        known, order = set(like.examples["content"].dropna()), self.test.sample(None)
        found = identities(
            self.test, order, self.inputs.test_data.examples, self.schema, like.manifest.format
        )
        shared = torch.tensor(found.filter(like="content").isin(known).any(axis=1).to_numpy())
        if not shared.any():
            raise InputError(f"--like: {self.wanted.like} records none of the examples of {self.wanted.data}")
        return torch.cat([order[shared], order[~shared]])[: self.wanted.examples or int(shared.sum())]

    def measure(self, records: Store, deadline: float | None, *, progress: bool) -> Record:
        """Get the result from the store, or make it as a job under the store's lock."""
        key = self.key
        if deadline and not self.stored(records, key):
            key = content_key(key, self.wanted.time_limit)

        def work(_subject: object, store: Store, device: torch.device) -> None:
            with progress_bar("Attacking", len(self.index), shown=progress) as advance:
                found = measure(
                    self.inputs.model,
                    self.test,
                    self.measurement,
                    device,
                    index=self.index,
                    clean_on_split=False,
                    seed=self.wanted.seed,
                    advance=advance,
                    unfinished=Unfinished(store, key),
                    deadline=deadline,
                    description=self.inputs.description,
                )
            store.put("evaluations", key, found)

        subject, done = _Subject(key, self.measurement), lambda *_: bool(self.stored(records, key))
        job = Job(partial(with_evidence, work), done, subject, one_thread=False)
        ((_, outcome),) = dispatch(InProcessEngine(records, self.device), [job])
        if not (record := records.get("evaluations", key)):
            error = outcome.error_type(outcome.error or "its record is missing; run again")
            if outcome.traceback:
                error.add_note(outcome.traceback)
            raise error
        return record

    def run(self, record: Record, command: str, subject: Subject) -> Run:
        wanted, inputs, data = self.wanted, self.inputs, self.inputs.test_data
        data_name, index = (
            Path(wanted.data).resolve().stem,
            self.index[: len(record.arrays["examples/index"])],
        )
        collector = Collector(
            identities={data_name: identities(self.test, index, data.examples, self.schema)}
        )
        labels = {"dataset": data_name, "model": wanted.name, "method": wanted.name, "seed": wanted.seed}
        collector.add(
            labels | dict.fromkeys(("noise_type", "label_noise", "train_size")), record, pictures=True
        )
        metadata = dataset_metadata(self.test, index, data.dataset, self.protocol)
        metadata.classes, notes = inputs.classes, list(inputs.notes)
        if schema := self.schema:
            metadata.table, metadata.input_shape = schema, [schema.width]
            metadata.eps_unit = range_unit(inputs.ranges_from) if schema.scaled else metadata.eps_unit
            notes += [
                f"Eps and margins are in {metadata.eps_unit}.",
                *schema.describe(self.protocol.threats or {wanted.norm: ()}),
            ]
        notes += _chance_hint(record, len(inputs.classes))
        if wanted.time_limit:
            notes.append(
                f"{len(index):,} of the {len(self.index):,} examples were evaluated, each at full strength, within the "
                f"time limit of {clock(wanted.time_limit)}."
            )
        manifest = Manifest(
            kind="eval",
            name=wanted.name,
            command=command,
            subject=subject,
            config=to_jsonable_python(asdict(wanted)) | {"model_fingerprint": self.behaviour},
            methods=[wanted.name],
            seeds=[wanted.seed],
            datasets={data_name: metadata},
            protocol=protocol_metadata(wanted.suite, self.protocol, [record.metadata], transfer=False),
            models={wanted.name: self.identity} if self.identity else {},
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
