"""An ONNX model: ONNX Runtime gives its answers, and a conversion to torch its gradients.

A file that only scores one tensor is a network. One with a label among its outputs, or with an input for each column,
is an estimator in the style of scikit-learn.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError, describe, missing_extra
from robustbench_lm.models.onnx_session import Session, dtype_of, read_onnx

#: Stands in for a probability of zero, as trees give.
_LEAST_PROBABILITY = 1e-30


class OnnxNetwork(nn.Module):
    """Gives the outputs `names`. `twin` is a conversion that does the same arithmetic, or why there is none."""

    twin: nn.Module | str

    def __init__(self, session: Session, names: Sequence[str], twin: nn.Module | str) -> None:
        super().__init__()
        self.session, self.names, self._in_torch = session, names, False
        vars(self)["twin"] = twin  # no submodule, since its weights and its device are the surrogate's

    def forward(self, x: Tensor) -> Any:
        if self._in_torch:
            if isinstance(self.twin, str):
                raise InputError(self.twin)
            return self.twin(x)
        arrays = self.session.run(self.names, [x.detach().cpu().numpy()])
        outputs = [torch.from_numpy(array).to(x.device) for array in arrays]
        return outputs[0] if len(outputs) == 1 else dict(zip(self.names, outputs, strict=True))


@contextmanager
def in_torch(model: nn.Module) -> Iterator[None]:
    """In the block, any ONNX network within `model` runs as its conversion, whose operations can be traced."""
    networks = [module for module in model.modules() if isinstance(module, OnnxNetwork)]
    for network in networks:
        network._in_torch = True
    try:
        yield
    finally:
        for network in networks:
            network._in_torch = False


class OnnxFunction:
    """Gives the outputs `names` side by side, for an array or for a frame with a column for each input."""

    def __init__(self, session: Session, names: Sequence[str]) -> None:
        self.session, self.names = session, names
        if len(session.inputs) > 1:
            self.feature_names_in_ = [given.name for given in session.inputs]
        elif len(session.sizes) == 1:
            self.n_features_in_ = session.sizes[0]

    def __call__(self, x: Any) -> np.ndarray:
        return np.concatenate(self._run(self.names, x), 1)

    def _run(self, names: Sequence[str], x: Any) -> list[np.ndarray]:
        columns = [x[name] for name in self.feature_names_in_] if len(self.session.inputs) > 1 else [x]
        return self.session.run(names, [np.asarray(column) for column in columns])


class OnnxLabeller(OnnxFunction):
    """The output `label` decides."""

    def __init__(self, session: Session, names: Sequence[str], label: str, classes: Sequence[Any]) -> None:
        super().__init__(session, names)
        self.label, self.classes_ = label, classes

    def predict(self, x: Any) -> np.ndarray:
        labels = self._run([self.label], x)[0][:, 0]
        if self.classes_ and (other := set(labels.tolist()).difference(self.classes_)):
            raise InputError(f"the model answers {min(other)!r}, which is none of the classes that it lists")
        return labels.astype(int) if labels.dtype == bool else labels


class _Classifier(OnnxLabeller):
    """The other outputs guide the attacks."""

    #: "ovo" if there is a score for each pair of classes, as scikit-learn says it.
    decision_function_shape = "ovr"

    def decision_function(self, x: Any) -> np.ndarray:
        labels, *parts = self._run([self.label, *self.names], x)
        scores = np.concatenate(parts, 1).astype(np.float64)
        if _are_probabilities(scores):
            return np.log(scores.clip(_LEAST_PROBABILITY))
        if len(self.classes_) == 2 == scores.shape[1] and (scores[:, 0] == -scores[:, 1]).all():
            # An SVM's two scores are one distance with both signs, in an order that exporters do not agree on.
            return np.where(labels == np.array(self.classes_), abs(scores), -abs(scores))
        return scores

    def predict_proba(self, x: Any) -> np.ndarray:
        if not _are_probabilities(scores := self(x)):
            raise InputError("the model's scores are no probabilities, so a threshold does not apply")
        return scores


def _are_probabilities(scores: np.ndarray) -> bool:
    return scores.shape[1] > 1 and scores.min() > -1e-6 and np.allclose(scores.sum(1), 1, atol=2e-3)


@dataclass(frozen=True)
class OnnxModel:
    """`model` is a network or an estimator, and `converted` its conversion to torch, or why there is none."""

    model: Any
    converted: nn.Module | str
    classes: list[Any]
    #: The shape of one input, if the model insists on it.
    shape: tuple[int, ...] | None
    #: It takes whole numbers, so an image's pixels from 0 to 255.
    takes_levels: bool


def load_onnx(path: Path) -> OnnxModel:
    try:
        import onnx2pytorch  # noqa: F401
        import onnxruntime  # noqa: F401

        from robustbench_lm.models import onnx_graph
        from robustbench_lm.models.onnx_conversion import convert, rounds
    except ImportError:
        raise missing_extra("An ONNX model", "onnx", "onnx onnxruntime onnx2pytorch") from None
    try:
        proto = read_onnx(path)
        classes, pairwise = onnx_graph.classes_of(proto.graph), onnx_graph.is_pairwise(proto.graph)
        onnx_graph.unzip(proto.graph)
        session = Session.of(proto)
        _check_inputs(session.inputs)
        label, names = _outputs(session.outputs)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"damaged, or not a model that ONNX Runtime can run: {describe(error)}") from None
    dtype = dtype_of(session.inputs[0])
    coarse = dtype not in (np.float32, np.float64) or rounds(proto.graph)
    converted: nn.Module | str = "it takes columns or gives only labels"
    if names and len(session.inputs) == 1:
        try:
            converted = convert(proto, names, session, as_logits=bool(label))
        except Exception as error:
            converted = describe(error)
    model: Any
    if label:
        model = (_Classifier if names else OnnxLabeller)(session, names, label, classes)
        if pairwise and len(classes) > 2:
            model.decision_function_shape = "ovo"
    elif len(session.inputs) > 1:
        model = OnnxFunction(session, names)
    else:
        twin = "it rounds to float16 or to whole numbers" if coarse else converted
        model = OnnxNetwork(session, names, twin)
    if len(session.inputs) > 1:
        model.categories_ = onnx_graph.categories_of(proto.graph, model.feature_names_in_)
    flattens = not isinstance(model, OnnxNetwork) and len(session.sizes) <= 1
    shape = tuple(filter(None, session.sizes)) if all(session.sizes) and not flattens else None
    return OnnxModel(model, converted, classes, shape, dtype.kind in "iu")


def _check_inputs(inputs: Sequence[Any]) -> None:
    kind = dtype_of(inputs[0])
    tensor = len(inputs) == 1 and len(inputs[0].shape) > 1 and kind.kind in "fiu" and kind != np.int8
    columns = len(inputs) > 1 and all(given.shape[1:] in ([], [1]) for given in inputs)
    if not (tensor or columns):
        taken = ", ".join(f"{given.name} ({given.type}, {given.shape})" for given in inputs)
        raise InputError(
            "the model must take a batch of inputs as one tensor of floats, uint8 or wider integers, or as one "
            f"input for each column of a table. It takes {taken}"
        )


def _outputs(outputs: Sequence[Any]) -> tuple[str | None, list[str]]:
    """The name of the output that holds labels, if one does, and the names of those that hold scores.

    Beside a label, the scores are one output for each class, or else the narrowest, since features are wider.
    """
    floats = [output for output in outputs if dtype_of(output).kind == "f"]
    labels = [output for output in outputs if output not in floats and output.shape[1:] in ([], [1])]
    scores = [output for output in floats or outputs if output not in labels]
    if named := [output for output in scores if output.name == "logits"]:
        scores = named
    elif labels and (tables := [output for output in scores if output.shape[1:] not in ([], [1])]):
        scores = [min(tables, key=lambda output: output.shape[1] if isinstance(output.shape[1], int) else 0)]
    return labels[0].name if labels else None, [output.name for output in scores]
