"""Evaluate one model that the user brings, and write a run folder."""

from dataclasses import asdict, replace
from pathlib import Path

from pydantic_core import to_jsonable_python

from robustbench_lm.attacks import load_suite
from robustbench_lm.engines import find_devices
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation import Protocol, examine
from robustbench_lm.registry import import_file
from robustbench_lm.runfolder import Manifest, Run
from robustbench_lm.runner.identity import model_fingerprint
from robustbench_lm.runner.output import destination, progress_bar, publish
from robustbench_lm.runner.subject import Assessment, load_subject
from robustbench_lm.store import DEFAULT_STORE, Record, Store, content_key
from robustbench_lm.threat import check_bounds
from robustbench_lm.trial.collect import Collector
from robustbench_lm.trial.facts import dataset_facts, device_name, protocol_facts, versions
from robustbench_lm.trial.figures import GALLERY, examination_record, figure
from robustbench_lm.trial.specs import MEASUREMENT_VERSION


def assess(
    wanted: Assessment,
    *,
    command: str,
    out: Path | None = None,
    store: Path | None = None,
    device: str = "auto",
    progress: bool = False,
) -> Run:
    if not (wanted.eps or wanted.margins):
        raise InputError("there is nothing to measure: give --eps, --margins or both")
    folder, place = destination(out, f"eval-{wanted.name}"), find_devices(device)[0]
    for path in wanted.plugins:
        import_file(path)
    bounds = check_bounds(wanted.bounds) if wanted.bounds else None
    protocol = Protocol(
        load_suite(wanted.suite),
        {wanted.norm: tuple(sorted(set(wanted.eps)))} if wanted.eps else {},
        (wanted.norm,) if wanted.margins else (),
        bounds or (0.0, 1.0),
        certify=wanted.certify,
        exact_seconds=wanted.exact_seconds,
    )
    subject = load_subject(wanted, bounds, place)
    model, test, tested = subject.model, subject.test, subject.tested
    protocol = replace(protocol, bounds=tested.bounds, batch_size=subject.batch_size)
    index = test.sample(wanted.examples)
    sample = test.take(index)

    records = Store.open(store or DEFAULT_STORE)
    identity = model_fingerprint(model, sample, protocol.bounds, place)
    key = content_key(identity, test.fingerprint, index.numpy(), protocol, wanted.seed, MEASUREMENT_VERSION)
    record = records.get("evaluations", key)
    if record is None:
        with progress_bar("Attacking", len(sample), shown=progress) as advance:
            found = examine(model, sample, protocol, seed=wanted.seed, witnesses=GALLERY, advance=advance)
        record = examination_record(found, protocol, sample, index)
        clean = figure("clean_accuracy", (found.prediction == sample.y).double().mean(), n=len(sample))
        record = Record({**record.facts, "figures": [clean, *record.facts["figures"]]}, record.arrays)
        records.put("evaluations", key, record)

    data_name, collector = Path(wanted.data).resolve().stem, Collector()
    labels = {"dataset": data_name, "model": wanted.name, "method": wanted.name, "seed": wanted.seed}
    collector.add(labels | dict.fromkeys(("noise_type", "label_noise", "train_size")), record, pictures=True)
    facts = dataset_facts(test, wanted.examples, tested.dataset, protocol.bounds)
    facts = facts.model_copy(update={"classes": subject.classes, "eps_unit": tested.unit or facts.eps_unit})
    manifest = Manifest(
        kind="eval",
        name=wanted.name,
        command=command,
        config=to_jsonable_python(asdict(wanted)) | {"model_fingerprint": identity},
        methods=[wanted.name],
        seeds=[wanted.seed],
        datasets={data_name: facts},
        protocol=protocol_facts(wanted.suite, protocol, transfer=False),
        versions=versions(),
        device=device_name(place),
        notes=[*subject.notes, *_chance_hint(record, len(subject.classes))],
    )
    return publish(collector.run(manifest), folder)


def _chance_hint(record: Record, classes: int) -> list[str]:
    """Unlike the audit, this needs no statistical support: a first try often has only a few examples."""
    prediction, label = (record.arrays[f"examples/{name}"] for name in ("prediction", "label"))
    accuracy = (prediction == label).mean()
    one_class = len(set(prediction.tolist())) == 1 < len(set(label.tolist()))
    if accuracy > 1 / classes + 0.1 * (1 - 1 / classes) and not one_class:
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, and chance is {1 / classes:.1%}. If the model is better than that, "
        "check the normalisation (--mean, --std), the class order (--classes) and that its weights were loaded."
    ]
