"""Whether a model's gradients can guide an attack."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import gap_to
from robustbench_lm.threat import Bounds, length


def check_gradients(model: Target, x: Tensor, y: Tensor, bounds: Bounds) -> dict[str, int]:
    """Counts for one batch.

    dead_textbook: the cross-entropy's gradient is zero or not finite.
    misleading: a step of one grey level down our own gradient is no better than the same step up.
    """
    x = x.detach().requires_grad_()
    loss = F.cross_entropy(model(x), y, reduction="sum")
    size = length(torch.autograd.grad(loss, x, materialize_grads=True)[0], "linf")
    step = model.gap_gradient(x, y, smoothing=0.1)[1].sign() * (bounds[1] - bounds[0]) / 255
    down, up = (gap_to(model.logits((x + sign * step).clamp(*bounds)), y) for sign in (-1, 1))
    return {
        "gradients": len(x),
        "dead_textbook": int((~size.isfinite() | (size == 0)).sum()),
        "misleading": int((down >= up).sum()),
    }
