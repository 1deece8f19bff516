"""What run.json says about the data, the protocol and the machine."""

import platform
from importlib.metadata import version

import torch

from robustbench_lm import __version__, runfolder
from robustbench_lm.data import Dataset, Split
from robustbench_lm.data.scaling import range_unit
from robustbench_lm.evaluation import Protocol
from robustbench_lm.store import content_key
from robustbench_lm.threat import Bounds


def dataset_facts(
    test: Split, examples: int | None, dataset: Dataset | None, bounds: Bounds = (0.0, 1.0)
) -> runfolder.DatasetFacts:
    """`dataset` is None where there is only a test split."""
    index = test.sample(examples)
    values = "pixel values" if len(test.input_shape) == 3 else "input values"
    return runfolder.DatasetFacts(
        train=dataset.train.fingerprint if dataset else None,
        test=test.fingerprint,
        sample=content_key(test.fingerprint, index.numpy()),
        examples=len(index),
        train_size=len(dataset.train) if dataset else None,
        input_shape=list(test.input_shape),
        classes=list(dataset.classes) if dataset else [str(label) for label in range(int(test.y.max()) + 1)],
        eps_unit=range_unit("the training split")
        if dataset and dataset.scale
        else f"{values} in [{bounds[0]:g}, {bounds[1]:g}]",
    )


def protocol_facts(names: tuple[str, ...], protocol: Protocol, *, transfer: bool) -> runfolder.ProtocolFacts:
    # Bounds change no attack's figure, but the exact step's counterexamples lower robust accuracy.
    exact = [] if protocol.exact_seconds is None else [protocol.exact_seconds]
    return runfolder.ProtocolFacts(
        suite=list(names),
        suite_fingerprint=content_key(
            protocol.suite, protocol.batch_size, protocol.version, transfer, *exact
        ),
        threats={norm: list(grid) for norm, grid in protocol.threats.items()},
        margins=list(protocol.margins),
        bounds=protocol.bounds,
    )


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "foolbox", "numpy")}
    return {"robustbench-lm": __version__, "python": platform.python_version(), **libraries}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
