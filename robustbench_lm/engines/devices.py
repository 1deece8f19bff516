"""Which devices to use, and how many workers to start on them."""

import os

import torch

from robustbench_lm.errors import InputError, unknown

#: Each worker holds its own torch and its own copy of the data.
_MOST_BY_DEFAULT = 8


def find_devices(name: str = "auto") -> list[torch.device]:
    """`auto` is every visible GPU, else the CPU. `cuda` is every GPU, and `cuda:1` that one."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    kind, _, index = name.lower().partition(":")
    if kind not in ("auto", "cpu", "cuda"):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0"])
    if kind == "cpu" or (kind == "auto" and not gpus):
        return [torch.device("cpu")]
    chosen = [gpu for gpu in gpus if index in ("", str(gpu.index))]
    if not chosen:
        raise InputError(f"--device {name}: torch sees {len(gpus) or 'no'} CUDA devices. Use --device cpu.")
    return chosen


def default_workers(devices: list[torch.device]) -> int:
    if devices[0].type == "cuda":
        return len(devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_BY_DEFAULT)
