"""A simulation of one GPU. Tensors stay on the CPU, and those whose storage is marked say that they are on `cuda:0`.

It finds what would fail or wait on a GPU, as far as Python can see. It says nothing of kernels, rounding or speed.
"""

import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from robustbench_lm.bounds import tracing

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "nonzero", "equal"}
_WAITS |= {"unique", "bincount", "allclose", "masked_select", "argwhere"}
_INDEXING = {"__getitem__", "__setitem__"}
#: They take tensors of two devices, or read only the type and the shape of the other.
_ANY_DEVICE = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_capability": lambda device=None: (7, 5),  # without bfloat16, which this CPU may lack too
    "get_device_name": lambda device=None: "Pretend GPU",
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "device": lambda device: nullcontext(),
    "is_current_stream_capturing": lambda: False,
    **dict.fromkeys(
        ("set_rng_state", "manual_seed_all", "synchronize", "empty_cache", "_lazy_init"), lambda *_: None
    ),
}


def on_device(value):
    return isinstance(value, Tensor) and not value.is_meta and hasattr(value.untyped_storage(), "on_device")


def _marked(result):
    for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
        tensor.untyped_storage().on_device = True
    return result


class PretendDevice(TorchFunctionMode):
    """`faults` has what a GPU would refuse, each with its place, and `waits` counts the calls that would wait."""

    def __init__(self):
        super().__init__()
        self.faults, self.waits = set(), 0

    def _fault(self, what):
        frame = [
            frame
            for frame in traceback.extract_stack()
            if "/torch/" not in frame.filename and frame.filename != __file__
        ][-1]
        self.faults.add(f"{what} at {frame.filename}:{frame.lineno}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        there = any(map(on_device, tensors))
        if name in _ANY_DEVICE:
            self.waits += name == "copy_" and there and not on_device(args[0])
            return func(*args, **kwargs)
        if (named := kwargs.get("device")) is not None and torch.device(named).type != "meta":
            there, kwargs["device"] = torch.device(named).type == "cuda", CPU
            result = func(*args, **kwargs)
            result = result.clone() if any(result is tensor for tensor in tensors) else result
        else:
            self._check(name, args, tensors) if there else None
            result = func(*args, **kwargs)
        if there and kwargs.get("generator") is not None:
            self._fault(f"{name} with a generator of the CPU")
        return _marked(result) if there else result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            self._fault(f"{name} of a tensor on the device")
        indices = tree_leaves(args[1]) if name in _INDEXING else []
        masks = [index for index in indices if on_device(index) and index.dtype == torch.bool]
        self.waits += name in _WAITS or bool(masks) or (name == "where" and len(args) == 1)
        if name in _INDEXING:  # The indices may be on the host, and a number may be written.
            tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor))]
        if any(
            not on_device(tensor)
            and (tensor.ndim or (tensor is args[0] and name.endswith("_") and "__" not in name))
            for tensor in tensors
        ):
            self._fault(f"{name} mixes devices")

    @staticmethod
    def _attribute(getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if not on_device(tensor):
            return value
        return (
            _marked(value)
            if name == "grad"
            else {"device": GPU, "is_cuda": True, "is_cpu": False}.get(name, value)
        )

    def _moved(self, name, args, kwargs):
        tensor, copy = args[0], kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            device, dtype, layout = GPU if name == "cuda" else CPU, None, None
        elif len(args) > 1 and isinstance(args[1], Tensor):
            device, dtype, layout = GPU if on_device(args[1]) else CPU, args[1].dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
        there = on_device(tensor) if device is None else device.type == "cuda"
        self.waits += on_device(tensor) and not there
        crosses, layout = there != on_device(tensor), layout or torch.preserve_format
        result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return _marked(result) if there else result


@contextmanager
def pretend_device():
    with ExitStack() as stack:
        for name, stand_in in _CUDA.items():
            stack.enter_context(patch.object(torch.cuda, name, stand_in))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
        stack.enter_context(patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        device, record = PretendDevice(), tracing._Recorder._record

        def on_the_device(
            *args,
        ):  # torch leaves a mode while it runs an operation, and the bounds work in there
            with device, torch._C._EnableTorchFunction():
                return record(*args)

        stack.enter_context(patch.object(tracing._Recorder, "_record", on_the_device))
        yield stack.enter_context(device)
