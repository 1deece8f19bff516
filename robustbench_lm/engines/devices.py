"""Which devices to use, how many workers to start on them, and how those hold their memory."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from robustbench_lm.errors import InputError, unknown

if TYPE_CHECKING:
    import torch

#: Each worker holds its own torch and its own copy of the data.
_MOST_BY_DEFAULT = 8
#: One process cannot launch a small model's kernels as fast as a GPU finishes them.
_SHARING_A_GPU = 4
#: From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Make this process reuse large blocks, which glibc would hand back and fault in again at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name.lower()):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0"])


def find_devices(name: str = "auto") -> list[torch.device]:
    """List the devices for a name. `auto` is every visible GPU, else the CPU; `cuda` is every GPU."""
    import torch

    check_device_name(name)
    kind, _, index = name.lower().partition(":")
    count = torch.cuda.device_count() if kind != "cpu" and torch.cuda.is_available() else 0
    if kind != "cuda" and not count:
        return [torch.device("cpu")]
    chosen = [torch.device("cuda", number) for number in range(count) if not index or number == int(index)]
    if not chosen:
        seen = f"only cuda:0 to cuda:{count - 1}" if count else "no CUDA device"
        why = "" if torch.backends.cuda.is_built() else ", as this build of torch has no CUDA"
        raise InputError(
            f"--device {name}: torch sees {seen}{why}. Use --device {'cuda' if count else 'cpu'}."
        )
    return chosen


def default_workers(devices: Sequence[torch.device], *, small_models: bool = False) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if devices[0].type != "cuda":
        return min(cores, _MOST_BY_DEFAULT)
    each = min(_SHARING_A_GPU, cores // len(devices)) if small_models else 1
    return len(devices) * max(1, each)


def only(device: torch.device) -> dict[str, str]:
    """The environment in which `device` is the only GPU. A process takes memory on every GPU that it touches."""
    if device.type != "cuda":
        return {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": listed.split(",")[device.index].strip() if listed else str(device.index)}


def device_name(device: torch.device) -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
