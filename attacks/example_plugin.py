"""An attack as a plug-in. Try it with:

run-bench eval MODEL --data digits --eps 0.1 --plugin attacks/example_plugin.py --suite standard --suite corners
"""

import torch
from torch import Tensor, nn

from robustbench_lm import register
from robustbench_lm.attacks import Attack
from robustbench_lm.threat import Threat


@register.attack("corners", norms=["linf"], gradient_free=True)
def corners(*, tries: int = 20) -> Attack:
    """Try random corners of the ball, and keep any that is misclassified."""

    @torch.no_grad()
    def attack(model: nn.Module, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        best = x.clone()
        for _ in range(tries):
            point = threat.project(x + threat.eps * torch.randn_like(x).sign(), x)
            wrong = model(point).argmax(1) != y
            best[wrong] = point[wrong]
        return best

    return attack
