"""Random streams that depend on a seed and a purpose, and on nothing else."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *purpose: object) -> int:
    """A 63-bit seed for one purpose. Different purposes give unrelated streams."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generator(seed: int, *purpose: object) -> torch.Generator:
    """A CPU generator, so that subsets and batch orders are the same on every device."""
    return torch.Generator().manual_seed(derive(seed, *purpose))


@contextmanager
def seeded(seed: int, *purpose: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for the block, and hand them back as they were."""
    value = derive(seed, *purpose)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Every GPU is forked because attack libraries call torch.manual_seed, which reseeds them all.
    on_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if on_gpu else []):
        torch.default_generator.manual_seed(value)
        if on_gpu:
            torch.cuda.manual_seed_all(value)
        random.seed(value)
        np.random.seed(value % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
