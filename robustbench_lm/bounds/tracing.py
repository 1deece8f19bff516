"""Build a model's graph by watching the operations that it really runs.

Module types are never trusted, so hooks, overridden `forward` methods and functional calls all count. Any
operation on input-dependent values that has no rule stops the trace.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from robustbench_lm.bounds.aliases import AliasTracker
from robustbench_lm.bounds.graph import Affine, Graph, Node, UnsupportedError, sources
from robustbench_lm.bounds.maps import Reshape, Select
from robustbench_lm.bounds.translation import RULES, Arguments
from robustbench_lm.errors import describe, is_device_fault
from robustbench_lm.models.onnx_adapter import in_torch
from robustbench_lm.models.operations import Escapes, OperationMode, by_name
from robustbench_lm.models.probe import scores_of

#: Enough examples for any mixing of them to show.
_EXAMPLES = 3
#: Operations that leave memory as it is, beside those that torch marks as views.
_VIEWS = {"_unsafe_view", "as_strided", "squeeze", "unsqueeze", "t", "transpose", "detach", "unsafe_split"}
#: Operations that copy values unchanged. Running one on the tags tells where each value went.
_MOVES = {"clone", "cat", "stack", "flip", "roll", "repeat", "pixel_shuffle", "pixel_unshuffle", "index"}
_MOVES |= {"index_select", "channel_shuffle", "constant_pad_nd", "_to_copy", "copy"}
_MOVES |= {f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2)}
#: Operations that read only a tensor's shape and type.
_BLANKS = {
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}
_SQUASHES = {"_softmax": "softmax", "_log_softmax": "log_softmax", "sigmoid": "sigmoid"}


def trace(model: nn.Module, example: Tensor) -> Graph:
    """The graph of `model`, which is in eval mode, for inputs like `example` [...]."""
    x = example.expand(_EXAMPLES, *example.shape).clone(memory_format=torch.contiguous_format)
    if x.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError(f"it computes in {x.dtype}, and the bounds allow for float32 rounding only")
    recorder = _Recorder(AliasTracker(x))
    try:
        with (
            torch.no_grad(),
            in_torch(model),
            _naming(model, recorder.layers),
            Escapes(recorder.escaping),
            recorder,
        ):
            out = model(x)
    except Exception as error:
        if is_device_fault(error):
            raise
        raise UnsupportedError(recorder.refusal or f"it cannot be traced ({describe(error)})") from error
    if recorder.refusal:  # the model caught the error and went on
        raise UnsupportedError(recorder.refusal)
    try:
        return recorder.graph(out if isinstance(out, Tensor) else scores_of(out, _EXAMPLES))
    except UnsupportedError as error:
        raise UnsupportedError(recorder.refusal or f"its output {error}") from None


class _Recorder(OperationMode):
    def __init__(self, tracker: AliasTracker) -> None:
        super().__init__()
        self.tracker, self.busy = tracker, False
        self.layers: list[str] = []
        self.refusal: str | None = None
        # A squash is a stand-in node, which nothing may read: its place gives its kind and whose it is.
        self._squashes: dict[int, tuple[str, str]] = {}

    def where(self, operation: str) -> str:
        return f"{self.layers[-1] if self.layers else 'the model'} uses `{operation}`"

    def refuse(self, reason: str) -> UnsupportedError:
        self.refusal = self.refusal or reason
        return UnsupportedError(self.refusal)

    def escaping(self, name: str, values: list[Any]) -> None:
        """Refuse what would hide the input's influence."""
        if not self.busy and any(map(self.tracker.follows, values)):
            shown = "data =" if name == "__set__" else name
            raise self.refuse(f"{self.where(shown)}, which hides values from the trace")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, was_busy, self.busy = kwargs or {}, self.busy, True
        name = func.overloadpacket.__name__.removesuffix("_")
        try:
            if torch.Tag.nondeterministic_seeded in func.tags:
                raise UnsupportedError("is random")
            if not any(map(self.tracker.follows, tree_leaves((args, kwargs)))):
                return func(*args, **kwargs)
            return self._record(func, name if func.namespace == "aten" else str(func), args, kwargs)
        except UnsupportedError as error:
            shown = "item" if name == "_local_scalar_dense" else name.strip("_").removeprefix("native_")
            raise self.refuse(f"{self.where(shown)}, which {error}") from None
        finally:
            self.busy = was_busy

    def _record(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        tracker, named = self.tracker, by_name(func, args, kwargs)
        if name in _BLANKS or name in _VIEWS or (func.is_view and "dtype" not in named):
            return func(*args, **kwargs)
        if "out" in named and name in _MOVES:
            raise UnsupportedError("the bounds do not cover with `out`")
        if name in _MOVES:
            tags = self._moved(func, name, named)
            out = func(*args, **kwargs)
            tracker.retag(out, tags)
            if name in ("_to_copy", "copy", "cat") and self._narrows(named, out):
                source = tracker.read(out)
                shape = tracker.nodes[source].shape
                tracker.write(out, tracker.add(Affine(shape, ((source, Reshape(shape)),), summands=1)))
            return out
        if name in _SQUASHES or name == "log":
            node = self._squash(name, named)
        elif name in RULES:
            node = RULES[name](tracker, named)
        else:
            raise UnsupportedError("the bounds do not cover")
        out = func(*args, **kwargs)
        values, *others = tree_leaves(out)
        tracker.write(values, node)
        if others and "max_pool" in name:
            tracker.forbid(others[0])  # where the maxima are
        return out

    def _narrows(self, named: Arguments, out: Tensor) -> bool:
        wide = (self.tracker.follows(value) and value.dtype == torch.float64 for value in tree_leaves(named))
        return out.dtype == torch.float32 and any(wide)

    def _moved(self, func: Any, name: str, named: Arguments) -> Tensor:
        if name in ("_to_copy", "copy"):
            return self.tracker.tags(named["src" if name == "copy" else "self"]).expand(named["self"].shape)
        # Tags are whole numbers that float64 holds exactly, and every kernel takes float64.
        carried = {key: named[key] for key in ("self", "tensors") if key in named}
        tagged = named | tree_map_only(Tensor, lambda value: self.tracker.tags(value).double(), carried)
        if any(map(self.tracker.follows, tree_leaves([named[key] for key in named.keys() - carried.keys()]))):
            raise UnsupportedError("picks values by the input")
        return func(**tagged | ({"value": 0} if "value" in named else {})).long()

    def _squash(self, name: str, named: Arguments) -> int:
        source = self.tracker.read(named["self"])
        shape = self.tracker.nodes[source].shape
        if name == "log":
            if self._squashes.get(source, ("",))[0] != "softmax":
                raise UnsupportedError("the bounds do not cover")
            kind, source = "log_softmax", self._beneath(source)
        elif name == "sigmoid":
            # Several sigmoids can all round to 1, and then a tie decides the class.
            if shape != (1,):
                raise UnsupportedError("the bounds cover only as a model's one output")
            kind = "sigmoid"
        else:
            kind, classes = _SQUASHES[name], named["self"].shape[named["dim"]]
            if named["dim"] % named["self"].ndim == 0 or not 1 < classes == named["self"][0].numel():
                raise UnsupportedError("the bounds cover only over the classes, as the last step")
        node = self.tracker.add(Affine(shape, ((source, Reshape(shape)),)))
        self._squashes[node] = kind, self.where(kind)
        return node

    def _beneath(self, squash: int) -> int:
        node = self.tracker.nodes[squash]
        assert isinstance(node, Affine)
        return node.terms[0][0]

    def graph(self, out: Tensor) -> Graph:
        tracker = self.tracker
        last = tracker.read(out if out.ndim == 2 else out[:, None])
        while _only_reshapes(tracker.nodes[last]) and last not in self._squashes:
            last = self._beneath(last)
        for node in tracker.nodes:
            for source in sources(node):
                if source in self._squashes and not (source == last and _only_reshapes(node)):
                    raise self.refuse(
                        f"{self._squashes[source][1]}, which the bounds cover only as the last step"
                    )
        width = out[0].numel()
        # One logit z stands for the two logits 0 and z.
        index = torch.arange(-1 if width == 1 else 0, width, device=out.device)
        logits = (
            Affine((2,), ((last, Select(index)),))
            if width == 1
            else Affine((width,), ((last, Reshape((width,))),))
        )
        return Graph((*tracker.nodes, logits), self._squashes[last][0] if last in self._squashes else None)


def _only_reshapes(node: Node) -> bool:
    plain = isinstance(node, Affine) and not node.summands and node.bias is None and len(node.terms) == 1
    return plain and isinstance(node, Affine) and isinstance(node.terms[0][1], Reshape)


@contextmanager
def _naming(model: nn.Module, layers: list[str]) -> Iterator[None]:
    """Keep in `layers` the modules that are running, innermost last."""

    def leave(*_: Any) -> None:
        layers.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                kind = type(module).__name__
                label = f"the layer {name} ({kind})" if name else f"the model ({kind})"
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda *_, label=label: layers.append(label), prepend=True
                    )
                )
                hooks.enter_context(module.register_forward_hook(leave))
        yield
