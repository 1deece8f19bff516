"""The black-box test of the large-margin paper: examples made on another model."""

from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.foolbox_adapter import pgd
from robustbench_lm.data import Split
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.threat import Threat

_REMEMBERED_VALUES = 50_000_000


class Transfer:
    """Makes PGD examples on a source model, and caches them, since they do not depend on the model under test."""

    def __init__(self, source: nn.Module) -> None:
        self.source = source
        self._made: dict[str, Tensor] = {}

    def points(self, x: Tensor, y: Tensor, threat: Threat, batch_size: int) -> Tensor:
        name = content_key(Split(x, y).fingerprint, threat, batch_size)
        if name in self._made:
            return self._made[name].to(x.device)
        with eval_mode(self.source), seeded(0, "transfer", device=x.device):
            points = pgd()(Target(self.source, x[:8], batch_size), x, y, threat=threat)
        if sum(made.numel() for made in self._made.values()) < _REMEMBERED_VALUES:
            self._made[name] = points.cpu()
        return points
