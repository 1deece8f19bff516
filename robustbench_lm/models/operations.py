"""What the tracers share: the arguments of torch's elementary operations, and the ways around those operations."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
BATCH_NORMS |= {"_native_batch_norm_legit", "_native_batch_norm_legit_no_training"}
_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "__set__"}
_ESCAPES |= {"apply_", "map_", "map2_", "__reduce_ex__", "__deepcopy__", "tensor", "new_tensor"}


class OperationMode(TorchDispatchMode):
    """A dispatch mode that does not import torch's compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Escapes(TorchFunctionMode):
    """Tells `seen` the name and the arguments of each call by which values leave torch with no operation to see."""

    def __init__(self, seen: Callable[[str, list[Any]], None]) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES:
            self.seen(name, tree_leaves(args))
        return func(*args, **(kwargs or {}))


def by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """An operation's arguments by their names in its schema, with the defaults."""
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
