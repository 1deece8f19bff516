"""Measure one model that the user brings, and write a run folder."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import torch
from pydantic_core import to_jsonable_python

from robustbench_lm.attacks import load_suite
from robustbench_lm.attacks.suite import keyed_suite
from robustbench_lm.engines import InProcessEngine, Job, dispatch, find_devices
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation import Protocol
from robustbench_lm.plugins import load_plugins
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import Manifest
from robustbench_lm.single.identity import model_fingerprint, model_identity
from robustbench_lm.single.inputs import EvalOptions, load_inputs
from robustbench_lm.stats import near_chance
from robustbench_lm.store import DEFAULT_STORE, Record, Store, content_key
from robustbench_lm.study.data_description import dataset_metadata, identities, table_metadata
from robustbench_lm.study.manifest import protocol_metadata, versions
from robustbench_lm.study.measure import measure
from robustbench_lm.study.progress import progress_bar
from robustbench_lm.study.publish import Collector, attempting, destination, publish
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
    folder = destination(out, f"eval-{wanted.name}")
    with attempting(folder):
        return publish(_measured(wanted, command, store, find_devices(device)[0], progress), folder)


def _measured(
    wanted: EvalOptions, command: str, store: Path | None, place: torch.device, progress: bool
) -> Run:
    if not (wanted.eps or wanted.margins):
        raise InputError("there is nothing to measure: give --eps, --margins or both")
    load_plugins(wanted.plugins)
    bounds = check_bounds(wanted.bounds) if wanted.bounds else None
    protocol = Protocol(
        load_suite(wanted.suite),
        {wanted.norm: tuple(sorted(set(wanted.eps)))} if wanted.eps else {},
        (wanted.norm,) if wanted.margins else (),
        (-math.inf, math.inf) if wanted.categorical else bounds or (0.0, 1.0),  # until the data is read
        certify=wanted.certify,
        exact_seconds=wanted.exact_seconds,
    )
    inputs = load_inputs(wanted, bounds, place)
    model, test, test_data = inputs.model, inputs.test, inputs.test_data
    suite = keyed_suite(protocol.suite, test.input_shape)
    protocol = replace(
        protocol,
        suite=suite,
        bounds=test_data.bounds,
        batch_size=inputs.batch_size,
        constraints=test_data.constraints,
    )
    index, records = test.sample(wanted.examples), Store.open(store or DEFAULT_STORE)
    identity = model_identity(model, test, place)
    behaviour = model_fingerprint(model, test.take(index), protocol.bounds, place)
    measurement = Measurement(test.fingerprint, len(index), protocol, None, (), (), None)
    key = content_key(identity, behaviour, measurement.key, wanted.seed)

    def work(_subject: object, store: Store, device: torch.device) -> None:
        with progress_bar("Attacking", len(index), shown=progress) as advance:
            found = measure(
                model, test, measurement, device, clean_on_split=False, seed=wanted.seed, advance=advance
            )
        store.put("evaluations", key, found)

    job = Job(
        work, lambda *_: bool(records.get("evaluations", key)), SimpleNamespace(key=key), one_thread=False
    )
    ((_, outcome),) = dispatch(InProcessEngine(records, place), [job])
    if not (record := records.get("evaluations", key)):
        error = outcome.error_type(outcome.error or "its record is missing; run again")
        if outcome.traceback:
            error.add_note(outcome.traceback)
        raise error

    data_name = Path(wanted.data).resolve().stem
    collector = Collector(identities={data_name: identities(test, index, test_data.examples)})
    labels = {"dataset": data_name, "model": wanted.name, "method": wanted.name, "seed": wanted.seed}
    collector.add(labels | dict.fromkeys(("noise_type", "label_noise", "train_size")), record, pictures=True)
    metadata = dataset_metadata(test, wanted.examples, test_data.dataset, protocol)
    metadata.classes, metadata.eps_unit = inputs.classes, test_data.unit or metadata.eps_unit
    metadata.table = table_metadata(test_data.examples, test_data.scale, test_data.constraints)
    manifest = Manifest(
        kind="eval",
        name=wanted.name,
        command=command,
        config=to_jsonable_python(asdict(wanted)) | {"model_fingerprint": behaviour},
        methods=[wanted.name],
        seeds=[wanted.seed],
        datasets={data_name: metadata},
        protocol=protocol_metadata(wanted.suite, protocol, [record.metadata], transfer=False),
        models={wanted.name: identity},
        versions=versions(),
        device=device_name(place),
        notes=[*inputs.notes, *_chance_hint(record, len(inputs.classes))],
    )
    return collector.run(manifest)


def _chance_hint(record: Record, classes: int) -> list[str]:
    """Give a note if accuracy is near chance. It needs no statistical support, as a first try has few examples."""
    prediction, label = (record.arrays[f"examples/{name}"] for name in ("prediction", "label"))
    accuracy = (prediction == label).mean()
    one_class = len(set(prediction.tolist())) == 1 < len(set(label.tolist()))
    if not near_chance(accuracy, classes) and not one_class:
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, and chance is {1 / classes:.1%}. If the model is better than that, "
        "check the normalisation (--mean, --std), the class order (--classes) and that its weights were loaded."
    ]
