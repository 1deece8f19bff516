"""Evaluate one model that the user brings, and write a run folder."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from robustbench_lm.attacks import Target, load_suite
from robustbench_lm.attacks.geometry import random_start
from robustbench_lm.data import Split
from robustbench_lm.data.class_map import read_class_map
from robustbench_lm.data.class_names import is_number
from robustbench_lm.data.files import Reading, check_options
from robustbench_lm.data.images import Framing
from robustbench_lm.data.tested import Tested, named_tested, read_tested
from robustbench_lm.engines import find_devices
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation import Protocol, examine
from robustbench_lm.evaluation.borrowing import borrowed
from robustbench_lm.evaluation.protocol import default_batch_size
from robustbench_lm.models.user import UserModel, load_model
from robustbench_lm.registry import components, import_file
from robustbench_lm.runfolder import Manifest, Run
from robustbench_lm.runner.output import STORE, destination, progress_bar, publish
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.threat import Bounds, Norm, Threat, check_bounds
from robustbench_lm.trial.collect import Collector
from robustbench_lm.trial.facts import dataset_facts, device_name, protocol_facts, versions
from robustbench_lm.trial.figures import GALLERY, examination_record, figure
from robustbench_lm.trial.specs import MEASUREMENT_VERSION

_NAMES_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The options of `run-bench eval` that decide its result."""

    model: str
    data: str
    norm: Norm = "linf"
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

    @property
    def name(self) -> str:
        if self.weights:
            return self.weights.stem
        return Path(self.model).name.removesuffix(".safetensors").removesuffix(".pt2")

    @property
    def names_a_data_set(self) -> bool:
        """A registered name wins over a folder that is called the same, which is then written ./NAME."""
        path, names = Path(self.data), components("dataset").keys() - {"files"}
        return self.data in names or not (path.exists() or path.suffix or path.name != self.data)


@dataclass(frozen=True)
class _Subject:
    """A model and test examples that fit each other. Labels are the model's outputs, called `classes`."""

    model: nn.Module
    test: Split
    tested: Tested
    classes: list[str]
    batch_size: int | None
    notes: tuple[str, ...]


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
        certify=wanted.certify or wanted.exact_seconds is not None,
        exact_seconds=wanted.exact_seconds,
    )
    subject = _subject(wanted, bounds, place)
    model, test, tested = subject.model, subject.test, subject.tested
    protocol = replace(protocol, bounds=tested.bounds, batch_size=subject.batch_size)
    index = test.sample(wanted.examples)
    sample = test.take(index)

    records = Store.open(store or STORE)
    identity = _model_fingerprint(model, sample, protocol.bounds, place)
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
        config=to_jsonable_python(asdict(wanted)),
        methods=[wanted.name],
        seeds=[wanted.seed],
        datasets={data_name: facts},
        protocol=protocol_facts(wanted.suite, protocol, transfer=False),
        versions=versions() | {"model": identity},
        device=device_name(place),
        notes=[*subject.notes, *_chance_hint(record, len(subject.classes))],
    )
    return publish(collector.run(manifest), folder)


def _subject(wanted: Assessment, bounds: Bounds | None, device: torch.device) -> _Subject:
    given = load_model(wanted.model, wanted.weights, weights_key=wanted.weights_key, device=device)
    tested = _tested(wanted, given, bounds)
    examples, shape = tested.examples, tested.split.input_shape
    model = given.fitted(shape, tested.scale, wanted.mean, wanted.std).to(device)
    # Memory follows the size that the network sees, not that of the small images before it.
    batch_size = default_batch_size(given.intake.shape or shape) if given.resizes(shape) else None
    folder = Path(wanted.data).is_dir() and not tested.dataset
    count = _output_count(model, tested, device, folder=folder)

    class_map = read_class_map(wanted.classes, given.intake.outputs, examples.names)
    if tested.dataset and not wanted.classes and all(is_number(name) for name, *_ in class_map.outputs):
        # A data set that is known by name has a published order, which its models follow.
        numbers = {name: number for number, name in enumerate(examples.names)}
        class_map = replace(class_map, pairs=numbers)
    assigned = class_map.assign(examples, count)
    y = torch.tensor([assigned.get(name, -1) for name in examples.names])[examples.y]
    classes = [name for name, *_ in class_map.outputs] or list(map(str, range(count)))
    for name, number in assigned.items():
        classes[number] = classes[number] if is_number(name) and class_map.outputs else name

    notes = [*given.notes, *examples.notes]
    if examples.columns and not given.intake.origin:
        notes.append(
            f"The model is given {len(examples.columns)} columns, in this order: {_some(examples.columns)}."
        )
    if folder and not class_map.outputs and not class_map.pairs and sorted(assigned) != list(assigned):
        notes.append(
            "Folder names are taken as output numbers. ImageFolder sorts 10 before 2: for a model that was "
            "trained so, list the names in that order with --classes."
        )
    if tested.unit:
        notes.append(f"Eps and margins are in {tested.unit}.")
    if not tested.dataset and any(name != str(number) for name, number in assigned.items()):
        pairs = [f"{name}={number}" for name, number in assigned.items()]
        notes.append(f"Classes and their outputs: {_some(pairs)}.")
    return _Subject(
        model, Split(examples.x, y), tested, classes, wanted.batch_size or batch_size, tuple(notes)
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)


def _tested(wanted: Assessment, model: UserModel, bounds: Bounds | None) -> Tested:
    table, images = bool(wanted.label or wanted.ignore), bool(wanted.image_size or wanted.channels)
    if wanted.names_a_data_set:
        if bounds not in (None, (0, 1)):
            raise InputError(
                f"{wanted.data} lies in [0, 1], so --bounds does not apply; use --mean and --std"
            )
        if table or images or wanted.train_data:
            raise InputError(
                f"{wanted.data} names a data set, so the options for tables and folders do not apply"
            )
        return named_tested(wanted.data, wanted.data_root)
    path, own = Path(wanted.data), model.framing
    if wanted.data_root:
        raise InputError(f"--data-root is for a data set that is known by name, and {path} is none")
    check_options(path, table=table, images=images)
    if wanted.image_size and model.intake.shape and own.size != wanted.image_size:
        raise InputError(f"the model takes inputs of shape {model.intake.shape}; leave out --image-size")
    framing = Framing(wanted.channels or own.channels, wanted.image_size or own.size, own.fit)
    reading = Reading(wanted.label, wanted.ignore, framing=framing, shape=model.intake.shape)
    return read_tested(path, reading, model.intake.origin, bounds, wanted.train_data)


def _output_count(model: nn.Module, tested: Tested, device: torch.device, *, folder: bool) -> int:
    probe = tested.split.inputs(slice(2)).to(device, copy=True)
    try:
        with borrowed(model), seeded(0, "probe", device=device):
            return Target(model, probe, len(probe)).classes
    except InputError as error:
        if folder:
            raise InputError(f"{error} Say what it takes with --image-size and --channels.") from error
        if tested.examples.columns:
            raise InputError(f"{error} Leave out columns that are no features with --ignore.") from error
        raise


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


def _model_fingerprint(model: nn.Module, sample: Split, bounds: Bounds, device: torch.device) -> str:
    """Changes with the weights, with the user's source files, and with the model's behaviour.

    Behaviour, which is its outputs and gradients at clean and noisy inputs, catches what neither of the
    others shows: a setting read from a file or the environment, or an upgraded library.
    """
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    weights = {
        name: value.cpu().flatten().contiguous().view(torch.uint8).numpy() for name, value in tensors.items()
    }
    with borrowed(model), seeded(0, "fingerprint", device=device):
        x = sample.inputs(slice(8)).to(device)
        target, behaviour = Target(model, x, len(x)), []
        for eps in (0, 0.01, 0.1, 1):
            point = random_start(x, Threat("linf", eps * (bounds[1] - bounds[0]), bounds))
            scores = target.scores(point)
            behaviour += [scores, target.gap_gradient(point, scores.argmax(1))[1]]
    return content_key(weights, _user_sources(), [values.cpu().numpy() for values in behaviour])


def _user_sources() -> list[str]:
    """Digests of every imported file that is neither ours nor an installed library's."""
    installed = [Path(path) for path in sysconfig.get_paths().values()] + [Path(__file__).parents[1]]
    installed = [folder for folder in installed if folder != Path(sysconfig.get_path("data"))]
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    prefixes = tuple(f"{folder}{os.sep}" for folder in installed)
    own = (Path(file) for file in files if isinstance(file, str) and not file.startswith(prefixes))
    return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in own if path.is_file())
