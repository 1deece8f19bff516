"""Leave alone the weights that a loss steps with an optimiser of its own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from robustbench_lm.models.loss_hooks import LossHooks


class SelfTrained:
    """The weights of the optimisers that a loss holds, and of any that has stepped since the loop's own did."""

    def __init__(self, hooks: LossHooks) -> None:
        self.hooks, self.held = hooks, hooks.self_trained()
        self.stepped: set[Tensor] = set()

    def watching(self) -> AbstractContextManager[Any]:
        """In the block, notice the optimisers that the loss makes only as it trains, or keeps in a global."""
        return register_optimizer_step_pre_hook(self._note)

    def _note(self, optimizer: optim.Optimizer, *_: Any) -> None:
        self.stepped.update(weight for group in optimizer.param_groups for weight in group["params"])

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Hide those weights' gradients for the block, in which the loop clips and steps."""
        if not self.stepped <= self.held:
            self.held = self.hooks.self_trained()
        gradients = {weight: weight.grad for weight in self.held | self.stepped}
        for weight in gradients:
            weight.grad = None
        yield
        for weight, gradient in gradients.items():
            weight.grad = gradient
        self.stepped.clear()
