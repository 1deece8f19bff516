"""The inputs that a threat is fitted to: their shape, their valid values, and their layout as images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_lm.threat import LINF, Bounds, Constraints, Threat

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Space:
    """The valid inputs. `shape` is that of one. Tensors are [N, ...], and `x` holds the clean inputs."""

    shape: tuple[int, ...]
    bounds: Bounds = (0.0, 1.0)
    constraints: Constraints | None = None

    def valid(self, points: Tensor, x: Tensor) -> Tensor:
        """The valid inputs nearest to `points`."""
        if not self.constraints:
            return points.clamp(*self.bounds)
        return Threat(LINF, bounds=self.bounds, constraints=self.constraints).confine(points, x)

    def ends(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each feature's least and largest value, like `x`. A column without limits keeps to its range."""
        if not self.constraints:
            low, high = (x.new_full((), end).expand_as(x) for end in self.bounds)
            return low, high
        low, high = self.constraints.box(x)
        if self.constraints.extent:
            return low.maximum(x.clamp_max(0)), high.minimum(x.clamp_min(1))
        return low, high

    @property
    def has_images(self) -> bool:
        return len(self.shape) in (2, 3)

    @property
    def _channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] in _CHANNELS and self.shape[0] not in _CHANNELS

    @property
    def image_size(self) -> tuple[int, ...]:
        """Height and width."""
        return self.shape[:2] if self._channels_last else self.shape[-2:]

    def channels_first(self, x: Tensor) -> Tensor:
        """Inputs as [N, C, H, W]."""
        return x.movedim(3, 1) if self._channels_last else x[:, None] if len(self.shape) == 2 else x

    def as_given(self, images: Tensor) -> Tensor:
        """Undo `channels_first`."""
        return (
            images.movedim(1, 3) if self._channels_last else images[:, 0] if len(self.shape) == 2 else images
        )

    def black_and_white(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The two ends of each feature's range, whether or not it is fixed. They broadcast over the inputs."""
        ends = (self.constraints.low, self.constraints.high) if self.constraints else self.bounds
        low, high = torch.tensor(ends, dtype=like.dtype, device=like.device)
        return (low.view(self.shape), high.view(self.shape)) if self.constraints else (low, high)
