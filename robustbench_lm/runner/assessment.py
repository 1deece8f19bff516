"""Evaluate one model that the user brings, and write a run folder."""

import hashlib
import os
import sys
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from robustbench_lm.attacks import Target, load_suite
from robustbench_lm.attacks.geometry import random_start
from robustbench_lm.data import Dataset, Split, load_dataset, read_npz
from robustbench_lm.engines import find_devices
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation import Protocol, examine
from robustbench_lm.evaluation.borrowing import borrowed
from robustbench_lm.models.user import load_model, normalised
from robustbench_lm.registry import component, import_file
from robustbench_lm.runfolder import Manifest, Run
from robustbench_lm.runner.output import STORE, destination, progress_bar, publish
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.threat import Bounds, Norm, Threat, check_bounds
from robustbench_lm.trial.collect import Collector
from robustbench_lm.trial.facts import dataset_facts, device_name, protocol_facts, versions
from robustbench_lm.trial.figures import GALLERY, examination_record, figure
from robustbench_lm.trial.specs import MEASUREMENT_VERSION


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The options of `run-bench eval` that decide its result."""

    model: str
    data: str
    norm: Norm = "linf"
    eps: tuple[float, ...] = ()
    weights: Path | None = None
    data_root: Path | None = None
    plugins: tuple[Path, ...] = ()
    suite: tuple[str, ...] = ("standard",)
    examples: int | None = None
    margins: bool = False
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bounds: Bounds = (0.0, 1.0)
    batch_size: int | None = None
    seed: int = 0

    @property
    def name(self) -> str:
        return self.weights.stem if self.weights else Path(self.model).name.removesuffix(".safetensors")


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
    threats = {wanted.norm: tuple(sorted(set(wanted.eps)))} if wanted.eps else {}
    margins = (wanted.norm,) if wanted.margins else ()
    protocol = Protocol(
        load_suite(wanted.suite), threats, margins, check_bounds(wanted.bounds), wanted.batch_size
    )
    test, dataset = _test_split(wanted)
    index = test.sample(wanted.examples)
    sample = test.take(index)
    model = load_model(wanted.model, wanted.weights)
    model = normalised(model, wanted.mean, wanted.std, test.input_shape[0]).to(place)

    records = Store.open(store or STORE)
    identity = _model_fingerprint(model, sample, protocol.bounds, place)
    key = content_key(identity, sample.fingerprint, index.numpy(), protocol, wanted.seed, MEASUREMENT_VERSION)
    record = records.get("evaluations", key)
    if record is None:
        with progress_bar("Attacking", len(sample), shown=progress) as advance:
            found = examine(model, sample, protocol, seed=wanted.seed, witnesses=GALLERY, advance=advance)
        record = examination_record(found, protocol, sample, index)
        clean = figure("clean_accuracy", (found.prediction == sample.y).double().mean(), n=len(sample))
        record = Record({**record.facts, "figures": [clean, *record.facts["figures"]]}, record.arrays)
        records.put("evaluations", key, record)

    data_name, collector = Path(wanted.data).stem, Collector()
    labels = {"dataset": data_name, "model": wanted.name, "method": wanted.name, "seed": wanted.seed}
    collector.add(labels | dict.fromkeys(("noise_type", "label_noise", "train_size")), record, pictures=True)
    manifest = Manifest(
        kind="eval",
        name=wanted.name,
        command=command,
        config=to_jsonable_python(asdict(wanted)),
        methods=[wanted.name],
        seeds=[wanted.seed],
        datasets={data_name: dataset_facts(test, wanted.examples, dataset, protocol.bounds)},
        protocol=protocol_facts(wanted.suite, protocol, transfer=False),
        versions=versions() | {"model": identity},
        device=device_name(place),
    )
    return publish(collector.run(manifest), folder)


def _test_split(wanted: Assessment) -> tuple[Split, Dataset | None]:
    if Path(wanted.data).suffix:
        return read_npz(Path(wanted.data), wanted.bounds), None
    if wanted.bounds != (0, 1):
        raise InputError(f"{wanted.data} lies in [0, 1], so --bounds does not apply; use --mean and --std")
    settings = {"root": str(wanted.data_root)} if wanted.data_root else {}
    dataset = load_dataset(component("dataset", wanted.data).resolve(settings))
    return dataset.test, dataset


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
