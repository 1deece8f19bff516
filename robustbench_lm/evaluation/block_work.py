"""What all attacks on one block of examples share: the referee, the steps taken, and the audit's evidence."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.gradient_check import gradient_agreement
from robustbench_lm.errors import BenchError, EvaluationError, describe
from robustbench_lm.evaluation.audit import Evidence
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.evaluation.tally import PerExample, Step
from robustbench_lm.models.backends import usual_convolutions
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Threat

_AGREEMENT_SAMPLE = 12


class BlockWork:
    """`remembered` runs an attack, unless an interrupted evaluation has left its claims."""

    def __init__(
        self,
        referee: Referee,
        model: Target,
        estimators: list[Target],
        protocol: Protocol,
        seed: int,
        remembered: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.referee, self.model, self.estimators, self.protocol = referee, model, estimators, protocol
        self.seed, self.remembered = seed, remembered
        self.evidence: Evidence = defaultdict(Counter)
        self.attacks_run: set[str] = set()
        #: The steps of this evaluation, and those of an earlier one that it goes on from.
        self.steps, self.earlier = set[Step](), set[Step]()
        #: As in `PerExample`.
        self.alone: dict[tuple[str, str], Tensor] = {}
        self.at_level: dict[tuple[str, float], Tensor] = {}
        self.margin_left = {
            (norm, eps): torch.ones_like(referee.y, dtype=referee.x.dtype)
            for norm, grid in protocol.budgets.items()
            for eps in grid
        }

    def resume(self, found: PerExample, steps: set[Step]) -> None:
        """Go on from what those steps found on the same examples."""
        referee, self.earlier = self.referee, steps
        for name, distance in found.distance.items():
            referee.distance[name] = referee.distance[name].minimum(distance)
            referee.adversarial_prediction[name] = found.adversarial_prediction[name]
            referee.adversarial[name][found.kept[name]] = found.adversarial[name]
        self.alone |= found.alone
        self.at_level |= found.at_level
        self.margin_left |= found.margin_left

    def is_due(self, step: str, threat: str | None = None, level: float | None = None) -> bool:
        """Note that a step is taken, and say whether it still has to be."""
        self.steps.add((step, threat, level))
        return (step, threat, level) not in self.earlier

    def attack(self, name: str, work: Callable[[], Any], *purpose: object) -> Any:
        """Run an attack, with the random numbers for that purpose."""
        with seeded(self.seed, *purpose, device=self.referee.x.device), usual_convolutions():
            try:
                return self.remembered(work)
            except BenchError:
                raise
            except (Exception, SystemExit) as error:
                raise EvaluationError(f"the attack {name} failed: {describe(error)}") from error

    def test_gradients(self, rows: Tensor, points: Tensor, threat: Threat, counts: Counter[str]) -> None:
        """Count how true the gradients are at `points`, for a few of `rows`. Noise would swamp a finite difference."""
        rows = rows[:: max(1, len(rows) // _AGREEMENT_SAMPLE)][:_AGREEMENT_SAMPLE]
        if len(rows) and not self.referee.is_random:
            with seeded(self.seed, "gradient test", device=rows.device):
                cosine = gradient_agreement(
                    self.model, self.estimators, points[rows], self.referee.y[rows], threat
                )
            counts.update(tested=len(rows), agreement=round(1000 * cosine * len(rows)))

    def confirm(self) -> None:
        """Have the referee classify everything once more, and count the examples that survive by a close vote."""
        referee = self.referee
        self.evidence[None, None].update(unstable=referee.confirm())
        for name, close in referee.close_vote.items() if referee.is_random else ():
            for level in set(self.protocol.threats.get(name, ())):
                self.evidence[name, level]["close"] = int(
                    ((close <= level) & (referee.distance[name] > level)).sum()
                )
