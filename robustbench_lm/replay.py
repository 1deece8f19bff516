"""What a plug-in computes on a few fixed inputs. It shows a change that its key has missed, wherever that came from."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from robustbench_lm.seeds import generator
from robustbench_lm.store import content_key

#: By how much of its length a result may differ: on a machine that rounds alike, and on another.
_TOLERANCE, _TOLERANCE_ELSEWHERE = 1e-5, 1e-2
#: A difference this small may be all rounding, as that of two equal terms is.
_NEGLIGIBLE = 1e-6
Summary = str | list[float]


@dataclass(frozen=True)
class Replay:
    """A plug-in's `results`, which are None if they differ from one try to the next, and what it may read."""

    results: list[Summary] | None
    #: The digest of each file that it names, and the environment variables that it names.
    files: dict[str, str]
    variables: tuple[str, ...]
    #: The digest of its package, if it is an installed one.
    package: str
    rounding: str = field(default_factory=lambda: _rounding())

    def stored(self) -> dict[str, Any]:
        return {"results": self.results, "package": self.package, "rounding": self.rounding}

    def agrees_with(self, stored: dict[str, Any]) -> bool:
        now, then = self.results, stored["results"]
        tolerance = _TOLERANCE if stored["rounding"] == self.rounding else _TOLERANCE_ELSEWHERE
        if self.package != stored["package"] or now is None or then is None:
            return self.package == stored["package"] and now is then
        return len(now) == len(then) and all(_close(*pair, tolerance) for pair in zip(now, then, strict=True))


def summary(result: Any) -> Summary:
    """A digest of whole numbers. Of others, their length and their sums under three fixed sets of signs."""
    values = torch.as_tensor(result).detach().cpu().flatten()
    if not values.is_floating_point():
        return content_key(values.numpy())
    values = values.double().nan_to_num(0, 0, 0)
    signs = torch.randint(2, (3, len(values)), generator=generator(0, "replay")) * 2 - 1
    return [values.norm().item(), *(signs * values).sum(1).tolist()]


def _close(now: Summary, then: Summary, tolerance: float) -> bool:
    if isinstance(now, str) or isinstance(then, str):
        return now == then
    return all(abs(a - b) <= tolerance * then[0] + _NEGLIGIBLE for a, b in zip(now, then, strict=True))


def _rounding() -> str:
    """A digest that tells machines and builds of torch apart by how they round."""
    x = torch.randn(8, 8, 8, 8, generator=generator(0, "rounding"))
    results = x, F.conv2d(x, x), x.view(8, -1) @ x.view(-1, 8), x.log_softmax(3)
    return content_key(torch.__version__, torch.get_num_threads(), [result.numpy() for result in results])
