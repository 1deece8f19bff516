"""Measure one model that the user brings, and write a run folder."""

import hashlib
import os
import sys
import sysconfig
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from robustbench_lm.attacks import Target, load_suite
from robustbench_lm.data import Split
from robustbench_lm.engines import InProcessEngine, Job, dispatch, find_devices
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation import Protocol
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.registry import import_file
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import Manifest
from robustbench_lm.seeds import seeded
from robustbench_lm.single.inputs import EvalOptions, load_inputs
from robustbench_lm.store import DEFAULT_STORE, Record, Store, content_key
from robustbench_lm.study.manifest import protocol_metadata, versions
from robustbench_lm.study.measure import measure
from robustbench_lm.study.plan import dataset_metadata
from robustbench_lm.study.progress import progress_bar
from robustbench_lm.study.publish import Collector, destination, publish
from robustbench_lm.study.specs import MEASUREMENT_VERSION, Measurement
from robustbench_lm.threat import LINF, Bounds, Threat, check_bounds


def run_eval(
    wanted: EvalOptions,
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
    inputs = load_inputs(wanted, bounds, place)
    model, test, test_data = inputs.model, inputs.test, inputs.test_data
    protocol = replace(protocol, bounds=test_data.bounds, batch_size=inputs.batch_size)
    index, records = test.sample(wanted.examples), Store.open(store or DEFAULT_STORE)
    identity = model_fingerprint(model, test.take(index), protocol.bounds, place)
    key = content_key(identity, test.fingerprint, index.numpy(), protocol, wanted.seed, MEASUREMENT_VERSION)
    measurement = Measurement(test.fingerprint, len(index), protocol, None, (), (), None)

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
        raise outcome.error_type(outcome.error or "its record is missing; run again")

    data_name, collector = Path(wanted.data).resolve().stem, Collector()
    labels = {"dataset": data_name, "model": wanted.name, "method": wanted.name, "seed": wanted.seed}
    collector.add(labels | dict.fromkeys(("noise_type", "label_noise", "train_size")), record, pictures=True)
    metadata = dataset_metadata(test, wanted.examples, test_data.dataset, protocol)
    metadata = metadata.model_copy(
        update={"classes": inputs.classes, "eps_unit": test_data.unit or metadata.eps_unit}
    )
    manifest = Manifest(
        kind="eval",
        name=wanted.name,
        command=command,
        config=to_jsonable_python(asdict(wanted)) | {"model_fingerprint": identity},
        methods=[wanted.name],
        seeds=[wanted.seed],
        datasets={data_name: metadata},
        protocol=protocol_metadata(wanted.suite, protocol, [record.metadata], transfer=False),
        models={wanted.name: identity},
        versions=versions(),
        device=device_name(place),
        notes=[*inputs.notes, *_chance_hint(record, len(inputs.classes))],
    )
    return publish(collector.run(manifest), folder)


def _chance_hint(record: Record, classes: int) -> list[str]:
    """Give a note if accuracy is near chance. It needs no statistical support, as a first try has few examples."""
    prediction, label = (record.arrays[f"examples/{name}"] for name in ("prediction", "label"))
    accuracy = (prediction == label).mean()
    one_class = len(set(prediction.tolist())) == 1 < len(set(label.tolist()))
    if accuracy > 1 / classes + 0.1 * (1 - 1 / classes) and not one_class:
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, and chance is {1 / classes:.1%}. If the model is better than that, "
        "check the normalisation (--mean, --std), the class order (--classes) and that its weights were loaded."
    ]


def model_fingerprint(model: nn.Module, sample: Split, bounds: Bounds, device: torch.device) -> str:
    """Fingerprint a model by its weights, the user's source files, and its behaviour.

    Behaviour, which is its outputs and gradients at clean and noisy inputs, catches what neither of the
    others shows: a setting read from a file or the environment, or an upgraded library.
    """
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    weights = {
        name: value.cpu().flatten().contiguous().view(torch.uint8).numpy() for name, value in tensors.items()
    }
    with eval_mode(model), seeded(0, "fingerprint", device=device):
        x = sample.inputs(slice(8)).to(device)
        target, behaviour = Target(model, x, len(x)), []
        for eps in (0, 0.01, 0.1, 1):
            point = Threat(LINF, eps * (bounds[1] - bounds[0]), bounds).random_point(x)
            scores = target.scores(point)
            behaviour += [scores, target.margin_gradient(point, scores.argmax(1))[1]]
    return content_key(weights, _user_sources(), [values.cpu().numpy() for values in behaviour])


def _user_sources() -> list[str]:
    """Digests of every imported file that is neither ours nor an installed library's."""
    installed = [Path(path) for path in sysconfig.get_paths().values()] + [Path(__file__).parents[1]]
    installed = [folder for folder in installed if folder != Path(sysconfig.get_path("data"))]
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    prefixes = tuple(f"{folder}{os.sep}" for folder in installed)
    own = (Path(file) for file in files if isinstance(file, str) and not file.startswith(prefixes))
    return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in own if path.is_file())
