"""First-order margins: the logit gap over its gradient's dual norm. They are estimates, and bound nothing."""

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import best_rivals, gap_to
from robustbench_lm.attacks.target import input_gradient
from robustbench_lm.threat import DUAL, Norm, length

RIVALS = 10


def margin_estimates(model: Target, x: Tensor, y: Tensor, norms: tuple[Norm, ...]) -> Tensor:
    """[N, norms] for one batch: the least over the likeliest rivals, and 0 where the model is wrong."""
    x = x.detach().requires_grad_()
    logits = model.surrogate_logits(x)
    distances = []
    for rival in best_rivals(logits.detach(), y, RIVALS).T:
        gap = gap_to(logits, y, rival)
        gradient = input_gradient(gap, x, retain_graph=True)
        slopes = torch.stack([length(gradient, DUAL[norm]) for norm in norms], dim=1)
        distances.append(gap.detach().clamp_min(0)[:, None] / slopes)
    return torch.stack(distances).nan_to_num(0, torch.inf).amin(0)
