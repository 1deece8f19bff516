"""Which node's value lies in each cell of memory while a model runs.

Following memory and not tensors gives views, slices and in-place operations their true meaning.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from robustbench_lm.bounds.forms import Shape
from robustbench_lm.bounds.graph import Affine, Input, Node, UnsupportedError
from robustbench_lm.bounds.maps import Reshape, Select

# A tag is (node + 1) * _PER_NODE + example * (the node's size) + place. A constant has the tag 0.
_PER_NODE = 2**36


class AliasTracker:
    """Builds the graph's nodes while a model runs on `x` [N, ...], and tags each cell of memory with its node."""

    def __init__(self, x: Tensor) -> None:
        self.nodes: list[Node] = [Input(tuple(x.shape[1:]))]
        self.examples = len(x)
        # Each storage is kept alive, so that no other takes its address.
        self._tags: dict[int, tuple[object, Tensor]] = {}
        self.write(x, 0)

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def follows(self, value: object) -> bool:
        """Whether `value` is a tensor whose memory depends on the input."""
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
            return False
        return value.untyped_storage().data_ptr() in self._tags

    def tags(self, tensor: Tensor) -> Tensor:
        """A tag for each of the tensor's values."""
        if not self.follows(tensor):
            return torch.zeros_like(tensor, dtype=torch.int64)
        if not tensor.is_floating_point():
            raise UnsupportedError("takes indices that depend on the input")
        cells = self._tags[tensor.untyped_storage().data_ptr()][1]
        return cells.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def retag(self, tensor: Tensor, tags: Tensor) -> None:
        if tensor.dtype not in (torch.float32, torch.float64):
            raise UnsupportedError(f"gives {tensor.dtype} values")
        storage = tensor.untyped_storage()
        if tensor.numel() and not self.follows(tensor):
            cells = tags.new_zeros(storage.nbytes() // tensor.element_size())
            self._tags[storage.data_ptr()] = storage, cells
        self.tags(tensor).copy_(tags.clone())

    def forbid(self, indices: Tensor) -> None:
        """Note that these whole numbers depend on the input, so that any use of them is refused."""
        self._tags[indices.untyped_storage().data_ptr()] = indices.untyped_storage(), indices

    def write(self, tensor: Tensor, node: int) -> None:
        """Note that `tensor` now holds the node's values, in their order."""
        places = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
        self.retag(tensor, (node + 1) * _PER_NODE + places)

    def read(self, tensor: Tensor) -> int:
        """The node whose values `tensor` [N, ...] holds. One is added if they were rearranged."""
        if not tensor.ndim or len(tensor) != self.examples:
            raise UnsupportedError("does not keep the examples along the first axis")
        shape = tuple(tensor.shape[1:]) or (1,)
        tags = self.tags(tensor).reshape(self.examples, *shape)
        origin, terms = tags // _PER_NODE - 1, []
        for node in origin.unique().tolist():
            if node >= 0:
                terms.append((node, self._places(tags, origin == node, node)))
        if not terms:
            raise UnsupportedError("takes values that do not depend on the input")
        if len(terms) == 1 and _in_order(terms[0][1], self.nodes[terms[0][0]].shape):
            return self.reshaped(terms[0][0], shape)
        constants = tensor.reshape(tags.shape).double().where(origin < 0, 0)
        bias = self.shared(constants, shape) if constants.any() else None
        return self.add(Affine(shape, tuple((node, Select(index)) for node, index in terms), bias))

    def reshaped(self, node: int, shape: Iterable[int]) -> int:
        shape = tuple(shape)
        return node if self.nodes[node].shape == shape else self.add(Affine(shape, ((node, Reshape(shape)),)))

    def shared(self, constant: Tensor | float, shape: Shape) -> Tensor:
        """A constant that broadcasts against [N, *shape], as a float64 copy [1, *shape]."""
        device = next(iter(self._tags.values()))[1].device
        whole = torch.as_tensor(constant, dtype=torch.float64, device=device).expand(self.examples, *shape)
        if not whole.isfinite().all():
            raise UnsupportedError("uses a constant that is not finite")
        if (whole != whole[:1]).any():
            raise UnsupportedError("treats the examples of a batch differently")
        return whole[:1].clone(memory_format=torch.contiguous_format)

    def _places(self, tags: Tensor, from_node: Tensor, node: int) -> Tensor:
        """Where in `node` each value comes from, or -1. Every example must draw alike, on itself alone."""
        size = math.prod(self.nodes[node].shape)
        example = torch.arange(self.examples, device=tags.device).view(-1, *[1] * (tags.ndim - 1))
        places = (tags % _PER_NODE % size).where(from_node, -1)
        if (places != places[:1]).any() or (from_node & (tags % _PER_NODE // size != example)).any():
            raise UnsupportedError("mixes the examples of a batch")
        return places[0].contiguous()


def _in_order(places: Tensor, shape: Shape) -> bool:
    return places.flatten().equal(torch.arange(math.prod(shape), device=places.device))
