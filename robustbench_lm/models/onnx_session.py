"""An ONNX file as ONNX Runtime runs it, on arrays of any batch size."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robustbench_lm.errors import InputError

#: A model and its weights are held as one protocol buffer, which cannot be much larger.
MAX_BYTES = 2 * 10**9
_RENAMED = {"float": "float32", "double": "float64", "string": "object"}


def read_onnx(path: Path) -> Any:
    """The model with any external weights, unless they pass the limit."""
    import onnx

    _check_size(size := path.stat().st_size)
    model = onnx.load(path, load_external_data=False)
    _check_size(
        size
        + sum(
            math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            for tensor in model.graph.initializer
            if tensor.external_data
        )
    )
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"the model takes {size / 1e9:.2f} GB, and the limit for ONNX is {MAX_BYTES / 1e9:g} GB. "
            "Give it as Python code with --weights, or as a .pt2 file."
        )


def dtype_of(value: Any) -> np.dtype:
    """The type of the elements of an input or output."""
    name = value.type.removeprefix("tensor(").removesuffix(")")
    if "(" in name:
        raise InputError(f"its {value.name} is no tensor, but {value.type}")
    return np.dtype(_RENAMED.get(name, name))


class Session:
    """ONNX Runtime on the CPU. `content` is the model with its weights, and is all that a fingerprint sees.

    `batch` and `sizes` are the first input's, with None for any size, and with an image's channels first.
    """

    def __init__(self, content: np.ndarray, _version: str = "", simplified: Path | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # torch needs the cores in between.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if simplified:  # this level folds constants, and adds no operator of ONNX Runtime's own
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(simplified)
        self.content, self._version = content, onnxruntime.__version__
        self.runtime = onnxruntime.InferenceSession(
            content.tobytes(), options, providers=["CPUExecutionProvider"]
        )
        self.inputs, self.outputs = self.runtime.get_inputs(), self.runtime.get_outputs()
        self.batch, *sizes = (n if isinstance(n, int) and n > 0 else None for n in self.inputs[0].shape)
        self.channels_last = len(sizes) == 3 and sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        self.sizes = [sizes[2], *sizes[:2]] if self.channels_last else sizes

    @classmethod
    def of(cls, model: Any, simplified: Path | None = None) -> "Session":
        return cls(np.frombuffer(model.SerializeToString(), np.uint8), simplified=simplified)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.content, self._version)

    def run(self, names: Sequence[str], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs `names`, each as [N, values], for one array [N, ...] for each input."""
        count = len(arrays[0])
        arrays = [np.moveaxis(arrays[0], 1, 3)] if self.channels_last else arrays
        feeds = {
            given.name: _as_input(array, given) for given, array in zip(self.inputs, arrays, strict=True)
        }
        size, batches = self.batch or count, []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count if self.batch else slice(None)
            outputs = self.runtime.run(names, {name: array[rows] for name, array in feeds.items()})
            batches.append([output.reshape(size, -1) for output in outputs])
        return [np.concatenate(parts)[:count] for parts in zip(*batches, strict=True)]


def _as_input(array: np.ndarray, given: Any) -> np.ndarray:
    dtype = dtype_of(given)
    if dtype.kind in "iu" and array.dtype.kind == "f":
        if np.isnan(array).any():
            raise InputError(f"the model takes {given.name} as whole numbers, which cannot be missing")
        array = array.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    array = np.ascontiguousarray(array.astype(str) if dtype.kind == "O" else array, dtype)
    return array[:, None] if array.ndim < len(given.shape) == 2 else array
