"""Run a suite on one block of examples, and gather the evidence that the audit weighs."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_lm.attacks import Entry, Target
from robustbench_lm.attacks.race import SMALLEST_WAVE
from robustbench_lm.errors import BenchError, EvaluationError, describe
from robustbench_lm.evaluation.audit import Evidence, distrusts_gradients
from robustbench_lm.evaluation.gradients import check_gradients
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee, Ruling
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Norm, Threat

_GRADIENT_SAMPLE = 64
_UNLIMITED_SAMPLE = 8


class Cascade:
    """After `run`: the referee holds the worst case, and `alone[name, norm]` each compared attack's distances."""

    def __init__(
        self, model: Target, x: Tensor, y: Tensor, protocol: Protocol, seed: int, transfer: Transfer | None
    ) -> None:
        self.model, self.protocol, self.seed, self.transfer = model, protocol, seed, transfer
        self.referee = Referee(model, x, y, protocol.norms, protocol.bounds)
        self.alone: dict[tuple[str, Norm], Tensor] = {}
        self.evidence: Evidence = defaultdict(Counter)
        # Per threat, the least share of each example's gap that any claim left: who is nearest to breaking.
        self._gap_left: dict[Threat, Tensor] = defaultdict(lambda: torch.ones_like(y, dtype=x.dtype))

    def run(self, safe: dict[Norm, Tensor] | None = None) -> None:
        """`safe` is a proved radius per example. The cascade spends nothing on budgets within it."""
        protocol, suite = self.protocol, self.protocol.suite
        correct = self.referee.correct.nonzero()[:, 0]
        for rows in correct[:_GRADIENT_SAMPLE].split(self.model.batch_size) if len(correct) else ():
            x, y = self.referee.x[rows], self.referee.y[rows]
            self.evidence[None, None].update(check_gradients(self.model, x, y, protocol.bounds))
        for norm in protocol.margins:
            for entry in suite.select(norm, "margin"):
                self._attack(entry, correct, Threat(norm, bounds=protocol.bounds))
        for norm, grid in protocol.threats.items():
            threats = [Threat(norm, eps, protocol.bounds) for eps in sorted(set(grid)) if eps > 0]
            for entry in suite.select(norm, "compare"):
                self._compare(entry, norm, threats)
            if self.transfer:
                self.alone["transfer", norm] = self.referee.unbroken()
            # Largest first: surviving is the costly outcome, and each example then pays for it only once.
            settled = torch.zeros_like(self.referee.correct)
            for threat in reversed(threats):
                proved = safe[norm] >= threat.eps if safe and norm in safe else False
                self._worst_case(threat, skipped=settled | proved)
                settled = self.referee.distance[norm] > threat.eps
            if threats:
                self._try_unlimited(threats[-1])

    def _attack(self, entry: Entry, rows: Tensor, threat: Threat, referee: Referee | None = None) -> Ruling:
        referee = referee or self.referee
        if not len(rows):
            return Ruling(*torch.zeros(3, 0, dtype=torch.float64, device=rows.device))
        threat = replace(threat, eps=math.inf) if entry.minimum_norm else threat
        with seeded(self.seed, entry.name, threat.norm, threat.eps, int(rows[0]), device=rows.device):
            try:
                points = entry.spec.build()(self.model, referee.x[rows], referee.y[rows], threat=threat)
            except (BenchError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise EvaluationError(f"the attack {entry.name} failed: {describe(error)}") from error
        ruling = referee.judge(rows, points, threat)
        if referee is self.referee:
            self._gap_left[threat][rows] = self._gap_left[threat][rows].minimum(ruling.gap_left)
            self.evidence[threat.norm, None].update(claims=len(rows), invalid=int((~ruling.finite).sum()))
        return ruling

    def _compare(self, entry: Entry, norm: Norm, threats: list[Threat]) -> None:
        """Smallest budget first, since a witness within one budget is within every larger one."""
        distance = self.alone[entry.name, norm] = self.referee.unbroken()
        for threat in threats[:1] if entry.minimum_norm else threats:
            rows = (distance > threat.eps).nonzero()[:, 0]
            distance[rows] = distance[rows].minimum(self._attack(entry, rows, threat).distance)

    def _worst_case(self, threat: Threat, skipped: Tensor) -> None:
        suite, counts = self.protocol.suite, self.evidence[threat.norm, threat.eps]
        for entry in suite.select(threat.norm, "cascade", "recheck"):
            broke = self._in_waves(entry, threat, skipped)
            counts["black_box"] += broke if entry.gradient_free else 0
            counts["recheck"] += broke if entry.role == "recheck" else 0
        if self.transfer:
            counts["black_box"] += self._transfer(self.transfer, threat)
        if distrusts_gradients(counts, self.evidence[None, None], len(skipped)):
            for entry in suite.select(threat.norm, "escalation"):
                broke = self._in_waves(entry, threat, skipped)
                counts["black_box"] += broke if entry.gradient_free else 0

    def _in_waves(self, entry: Entry, threat: Threat, skipped: Tensor) -> int:
        """Attack the nearest share of the survivors, then the next while any break. Returns how many did."""
        rows = self.referee.survivors(threat)
        rows = rows[~skipped[rows]]
        rows = rows[self._gap_left[threat][rows].argsort(stable=True)]
        size, total = max(SMALLEST_WAVE, math.ceil(entry.share * len(rows))), 0
        for wave in rows.split(size):
            broke = int((self._attack(entry, wave, threat).distance <= threat.eps).sum())
            total += broke
            if not broke:
                break
        return total

    def _transfer(self, transfer: Transfer, threat: Threat) -> int:
        referee, before = self.referee, len(self.referee.survivors(threat))
        points = transfer.points(referee.x, referee.y, threat, self.model.batch_size)
        ruling = referee.judge(torch.arange(len(points), device=points.device), points, threat)
        self.alone["transfer", threat.norm] = self.alone["transfer", threat.norm].minimum(ruling.distance)
        return before - len(referee.survivors(threat))

    def _try_unlimited(self, threat: Threat) -> None:
        """With the whole box to move in, working attacks break everything. These witnesses are not kept."""
        rows = self.referee.survivors(threat)[:_UNLIMITED_SAMPLE]
        if not len(rows):
            return
        low, high = threat.bounds
        x = self.referee.x[rows]
        whole = replace(threat, eps=(high - low) * (1 if threat.norm == "linf" else math.sqrt(x[0].numel())))
        referee = Referee(self.model, x, self.referee.y[rows], (threat.norm,), threat.bounds)
        # The cascade goes first because it stops as soon as it succeeds.
        select = self.protocol.suite.select
        for entry in select(threat.norm, "cascade") + select(threat.norm, "compare"):
            self._attack(entry, referee.survivors(whole), whole, referee)
        self.evidence[threat.norm, None].update(
            unlimited=len(rows), unlimited_left=len(referee.survivors(whole))
        )
