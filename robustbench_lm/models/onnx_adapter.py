"""An ONNX model: ONNX Runtime gives its answers, and a conversion to torch its gradients."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError, describe, missing_extra
from robustbench_lm.models.classifier import InputSpec
from robustbench_lm.models.exported import AnyBatch

_TYPES = {"tensor(float)": torch.float32, "tensor(double)": torch.float64, "tensor(float16)": torch.float16}


class _Session:
    """ONNX Runtime on the CPU. `content` is the model with its weights, and is all that a fingerprint sees."""

    def __init__(self, content: np.ndarray, _version: str = "", simplified: Path | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry(
            "session.intra_op.allow_spinning", "0"
        )  # torch needs the cores in between
        if simplified:  # this level folds constants, and adds no operator of ONNX Runtime's own
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(simplified)
        self.arguments = content, onnxruntime.__version__
        self.runtime = onnxruntime.InferenceSession(
            content.tobytes(), options, providers=["CPUExecutionProvider"]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Session, self.arguments


class _Runtime(nn.Module):
    def __init__(self, session: _Session) -> None:
        super().__init__()
        self.session = session

    def answer(self, x: Tensor) -> dict[str, Any]:
        runtime = self.session.runtime
        (given,) = runtime.get_inputs()
        outputs = runtime.run(
            None, {given.name: x.detach().to("cpu", _TYPES[given.type]).contiguous().numpy()}
        )
        return {output.name: values for output, values in zip(runtime.get_outputs(), outputs, strict=True)}

    def forward(self, x: Tensor) -> Any:
        found = {}
        for name, values in self.answer(x).items():
            if isinstance(values, list):  # scikit-learn's models give each row's probabilities by class
                values = np.array([list(row.values()) for row in values])
            if values.dtype.kind in "fiu":
                found[name] = torch.from_numpy(values).to(x.device)
        return next(iter(found.values())) if len(found) == 1 else found


class _Arranged(nn.Module):
    """A graph behind the layout and the type of float that it takes."""

    def __init__(self, graph: nn.Module, dtype: torch.dtype, channels_last: bool) -> None:
        super().__init__()
        self.graph, self.dtype, self.channels_last = graph, dtype, channels_last

    def forward(self, x: Tensor) -> Any:
        return self.graph((x.movedim(1, 3) if self.channels_last else x).to(self.dtype))


def load_onnx(path: Path) -> tuple[nn.Module, nn.Module | str, InputSpec]:
    """The model as ONNX Runtime runs it; its conversion to torch, or why there is none; and what it takes."""
    try:
        import onnx
        import onnx2pytorch  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError:
        raise missing_extra("An ONNX model", "onnx", "onnx onnxruntime onnx2pytorch") from None
    try:
        content = np.frombuffer(onnx.load(path).SerializeToString(), np.uint8)
        runtime = _Runtime(_Session(content))
    except Exception as error:
        raise InputError(f"damaged, or not a model that ONNX Runtime can run: {describe(error)}") from None
    inputs = runtime.session.runtime.get_inputs()
    if len(inputs) != 1 or inputs[0].type not in _TYPES or len(inputs[0].shape) < 2:
        taken = ", ".join(f"{given.name} ({given.type})" for given in inputs)
        raise InputError(f"the model must take one tensor of floats, a batch of inputs, and takes {taken}")
    batch, *sizes = (size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape)
    channels_last = len(sizes) == 3 and sizes[2] in (1, 3) and sizes[0] not in (1, 3)
    sizes = [sizes[2], *sizes[:2]] if channels_last else sizes
    shape = tuple(filter(None, sizes)) if all(sizes) else None

    def arranged(graph: nn.Module) -> nn.Module:
        graph = _Arranged(graph, _TYPES[inputs[0].type], channels_last)
        return AnyBatch(graph, torch.empty(batch, *(size or 64 for size in sizes))) if batch else graph

    try:
        converted: nn.Module | str = arranged(_converted(content))
    except Exception as error:
        converted = describe(error)
    named = runtime.answer(torch.zeros(batch or 1, *shape)).values() if shape and len(shape) == 1 else ()
    outputs = next((tuple((str(name),) for name in rows[0]) for rows in named if isinstance(rows, list)), ())
    return arranged(runtime), converted, InputSpec(outputs, shape)


def _converted(content: np.ndarray) -> nn.Module:
    import onnx
    from onnx2pytorch import ConvertModel

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        _Session(content, simplified=Path(folder, "model.onnx"))
        return ConvertModel(onnx.load(Path(folder, "model.onnx"))).eval()
