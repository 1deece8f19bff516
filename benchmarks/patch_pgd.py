"""The peer of the patch attack: plain PGD at every position."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def survives_every_position(model: nn.Module, x: Tensor, y: Tensor, side: int, steps: int = 20) -> Tensor:
    """Which examples [N] stay correct. An example is left as soon as one position breaks it."""
    corners = torch.cartesian_prod(*(torch.arange(length - side + 1) for length in x.shape[2:]))
    lines = [
        torch.arange(length) - start[:, None] for length, start in zip(x.shape[2:], corners.T, strict=True)
    ]
    down, across = ((line >= 0) & (line < side) for line in lines)
    masks = (down[:, :, None] & across[:, None])[torch.randperm(len(corners)), None].float()

    def holds(image: Tensor, label: Tensor, mask: Tensor) -> bool:
        points = image.lerp(torch.rand(len(mask), *image.shape), mask)
        for step in range(steps + 1):
            logits = model(points.requires_grad_())
            if (logits.argmax(1) != label).any():
                return False
            if step < steps:
                (slope,) = torch.autograd.grad(F.cross_entropy(logits, label.expand(len(mask))), points)
                points = (points.detach() + 2.5 / steps * mask * slope.sign()).clamp(0, 1)
        return True

    correct = model(x).argmax(1) == y
    each = zip(correct, x, y, strict=True)
    return torch.tensor(
        [bool(ok) and all(holds(a, b, mask) for mask in masks.split(256)) for ok, a, b in each]
    )
