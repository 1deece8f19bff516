"""A model's own random generators, which are seeded from the global one so that its draws repeat with the seed."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from robustbench_lm.dependencies import closure_of
from robustbench_lm.errors import is_user_code

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MOST_VISITED = 100_000


def own_generators(model: object) -> tuple[Any, ...]:
    """The generators in the model's attributes, and in the closures and globals that its own code names."""
    waiting, seen = [model], {id(model): model}
    while waiting and len(seen) < _MOST_VISITED:
        parts = {id(part): part for part in _held_by(waiting.pop(0)) if id(part) not in seen}
        seen |= parts
        waiting += parts.values()
    return tuple(
        part for part in seen.values() if isinstance(part, _KINDS) and type(part) is not random.SystemRandom
    )


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        if not is_user_code(value.__code__.co_filename):
            return []
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [
            *named,
            closure_of(value),
            *(value.__defaults__ or ()),
        ]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, ModuleType | torch.Tensor) or not hasattr(value, "__dict__"):
        return []
    return [*vars(value).values(), type(value)]


@contextmanager
def drawing_from_global(generators: Sequence[Any]) -> Iterator[None]:
    """Seed the generators from torch's global one for the block, and hand them back as they were."""
    with ExitStack() as stack:
        for generator in generators:
            seed = int(torch.randint(2**31, ()))
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
            else:
                numpy = isinstance(generator, np.random.RandomState)
                get, put = (
                    (generator.get_state, generator.set_state)
                    if numpy
                    else (generator.getstate, generator.setstate)
                )
                stack.callback(put, get())
                generator.seed(seed)
        yield
