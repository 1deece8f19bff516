"""Models as `torch.export` saves them: reading anyone's, and writing ours."""

import io
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from zipfile import ZipFile, is_zipfile

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from robustbench_lm.errors import InputError, describe, located
from robustbench_lm.models.checkpoint import input_spec_from, open_checkpoint
from robustbench_lm.models.classifier import InputSpec
from robustbench_lm.models.probe import scores_of
from robustbench_lm.store import check_format, write_atomically
from robustbench_lm.threat.columns import Schema

FORMAT = 2
_METADATA = "robustbench_lm.json"

_DEVICE = re.compile(rb'\{"type": "(?:cuda|mps|xpu)", "index": \w+\}')
_aten = torch.ops.aten
# Attacks recognise torch's public functions, and an exported graph calls the operators beneath them.
_SQUASHING: dict[Any, Callable[..., Tensor]] = {
    _aten.softmax.int: torch.softmax,
    _aten.log_softmax.int: torch.log_softmax,
    _aten.sigmoid.default: torch.sigmoid,
}
_PUBLIC = {
    _aten.relu.default: torch.relu,
    _aten.relu_.default: torch.relu_,
    _aten.linear.default: F.linear,
    _aten.conv2d.default: F.conv2d,
    **{getattr(_aten, name).default: getattr(torch, name) for name in ("round", "floor", "ceil", "trunc")},
}


class AnyBatch(nn.Module):
    """A graph that was exported for batches like `example`, on batches of any size. It stays in eval mode."""

    def __init__(self, graph: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.graph, self.batch, self.training = graph, len(example), False
        self.any_batch = self._takes_any_batch(example)

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Any:
        return self.graph(x) if self.any_batch else self._in_exported_batches(x)

    def _in_exported_batches(self, x: Tensor) -> Tensor:
        padded = torch.cat([x, x[:1].detach().expand(-len(x) % self.batch, *x.shape[1:])])
        return torch.cat([self._scores(batch) for batch in padded.split(self.batch)])[: len(x)]

    def _scores(self, x: Tensor) -> Tensor:
        out = self.graph(x)
        return out.reshape(len(x), -1) if isinstance(out, Tensor) else scores_of(out, len(x))

    @torch.no_grad()
    def _takes_any_batch(self, example: Tensor) -> bool:
        """Test whether the graph works on other batch sizes than the one that it was exported for."""
        random = torch.Generator().manual_seed(0)
        x = torch.rand(self.batch + 1, *example.shape[1:], generator=random).to(example)
        try:
            expected = self._in_exported_batches(x)
            tolerance = 1e-4 * expected.abs().max().item()
            return all(self._scores(x[:n]).sub(expected[:n]).abs().max() <= tolerance for n in (1, len(x)))
        except Exception:
            return False


class Exported(AnyBatch):
    """A program of `torch.export`, with torch's public functions in place of the operators beneath them."""

    def __init__(self, graph: fx.GraphModule, example: Tensor) -> None:
        # Applied to the whole batch, so that attacks find the logits of every example beneath it.
        ending = _cut_ending(graph)
        super().__init__(graph, example)
        self.ending = ending
        for node in graph.graph.nodes:
            node.target = (_PUBLIC | _SQUASHING).get(node.target, node.target)
        graph.recompile()

    def forward(self, x: Tensor) -> Any:
        return self.ending(super().forward(x))


def _cut_ending(graph: fx.GraphModule) -> Callable[[Any], Any]:
    """Take a final softmax or sigmoid out of the graph, and return it."""
    output = graph.graph.output_node()
    last = output.all_input_nodes[0]
    if len(output.all_input_nodes) > 1 or last.target not in _SQUASHING:
        return lambda out: out
    function, settings = _SQUASHING[last.target], last.args[1:]
    output.replace_input_with(last, last.all_input_nodes[0])
    graph.graph.eliminate_dead_code(lambda node: node is not last or bool(node.users))
    graph.recompile()
    return lambda out: function(out, *settings)


def load_exported(path: Path, device: torch.device) -> tuple[nn.Module, InputSpec]:
    from torch.export.passes import move_to_device_pass

    extra, log = {_METADATA: ""}, logging.getLogger("torch.export")
    with located(path):
        was_disabled, log.disabled = log.disabled, True  # it logs a traceback for a file that is no export
        try:
            program = move_to_device_pass(torch.export.load(_on_cpu(path), extra_files=extra), device)
        except Exception as error:
            raise InputError(f"not a model that torch.export.save wrote: {describe(error)}") from None
        finally:
            log.disabled = was_disabled
        graph: Any = program.module(check_guards=False)
        graph.validate_inputs = False  # they would refuse every batch size but the exported one
        inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or inputs[0].ndim < 2:
            raise InputError("the exported model must take one tensor, a batch of inputs")
        if any(map(_uses_batch_statistics, graph.graph.nodes)):
            raise InputError("it was exported in training mode; call model.eval() before torch.export.export")
        sizes = [size if isinstance(size, int) else size.node.hint or 2 for size in inputs[0].shape]
        fixed = all(isinstance(size, int) for size in inputs[0].shape[1:])
        model = Exported(graph, torch.empty(sizes, dtype=inputs[0].dtype, device=device))
        if not extra[_METADATA]:
            return model, InputSpec(shape=tuple(sizes[1:]) if fixed else None)
        metadata = json.loads(extra[_METADATA])
        check_format(metadata["format"], FORMAT, "the export")
        return model, input_spec_from(metadata)


def _on_cpu(path: Path) -> io.BytesIO:
    """Copy an export with the CPU in place of every other device, since torch's loader has no `map_location`."""
    copy = io.BytesIO()
    with ZipFile(path) as source, ZipFile(copy, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json") and not name.endswith(_METADATA):
                content = _DEVICE.sub(b'{"type": "cpu", "index": null}', content)
            elif content.startswith(b"PK\x03\x04"):  # written by torch.save, as the sample inputs are
                torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=False), saved := io.BytesIO())
                content = saved.getvalue()
            target.writestr(name, content)
    copy.seek(0)
    return copy


def _uses_batch_statistics(node: fx.Node) -> bool:
    # Without running statistics, batch norm uses the batch's in either mode.
    return node.target is _aten.batch_norm.default and node.args[3] is not None and node.args[5] is True


class _RawFeatures(nn.Module):
    """Scales a table's own values, and fills in those that are NaN, as `run` did."""

    low: Tensor
    span: Tensor
    fill: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        for name, values in zip(("low", "span", "fill"), (*schema.scale(), schema.fill()), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x.isnan(), self.fill, (x - self.low) / self.span)


def export_checkpoint(checkpoint: Path, path: Path) -> InputSpec:
    """Write a program that takes batches of any size: images in [0, 1], or a table's own values."""
    if path.exists() and not (
        is_zipfile(path) and any(n.endswith(_METADATA) for n in ZipFile(path).namelist())
    ):
        raise InputError(f"{path} exists, and run-bench did not write it; give another --out")
    classifier, metadata = open_checkpoint(checkpoint)
    input_spec = input_spec_from(metadata)
    schema = input_spec.origin and input_spec.origin.schema
    model = nn.Sequential(_RawFeatures(schema), classifier).eval() if schema else classifier
    try:
        example = torch.zeros(2, *metadata["input_shape"])
        program = torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    except Exception as error:
        raise InputError(f"{checkpoint}: torch.export cannot trace this model: {describe(error)}") from error
    # Stack traces hold absolute paths, and so may the settings, which only a checkpoint needs.
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    kept = {key: value for key, value in metadata.items() if key not in ("settings", "remodelling")}
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={_METADATA: json.dumps({"format": FORMAT, **kept})})
    write_atomically(path, content.getvalue())
    return input_spec
