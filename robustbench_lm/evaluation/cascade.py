"""Run a suite on one block of examples, and gather the evidence that the audit weighs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_lm.attacks import SuiteEntry, Target
from robustbench_lm.attacks.descent import SMALLEST_CHUNK
from robustbench_lm.attacks.gradient_check import gradient_agreement
from robustbench_lm.attacks.gradient_estimators import Jittered
from robustbench_lm.attacks.suite import Role, roles_in
from robustbench_lm.errors import BenchError, EvaluationError, describe
from robustbench_lm.evaluation.audit import Evidence, check_gradients, distrusts_gradients
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Threat

_GRADIENT_SAMPLE = 64
_AGREEMENT_SAMPLE = 12
_UNLIMITED_SAMPLE = 8
_NARROW_TABLE = 20


def is_narrow(shape: tuple[int, ...], protocol: Protocol) -> bool:
    """Whether inputs of that shape are rows with so few columns that the row search covers them."""
    valid = protocol.constraints
    return len(shape) == 1 and (valid.changeable if valid else shape[0]) <= _NARROW_TABLE


class Cascade:
    """Runs a suite on one block. The referee then holds the worst case, and `alone` each compared attack's."""

    def __init__(
        self,
        model: Target,
        estimators: list[Target],
        x: Tensor,
        y: Tensor,
        protocol: Protocol,
        *,
        seed: int,
        transfer: Transfer | None,
        remembered: Callable[[Callable[[], Tensor]], Tensor],
    ) -> None:
        """`remembered` runs an attack, unless an interrupted evaluation has left its points."""
        self.model, self.estimators, self.protocol, self.seed = model, estimators, protocol, seed
        self.transfer, self.remembered = transfer, remembered
        #: What textbook attacks get: the model as it is, unless only a surrogate has gradients.
        self.plain = model if model.has_gradients else next((e for e in estimators if e.surrogate), model)
        self.referee = Referee(self.model, x, y, protocol.norms)
        self.alone: dict[tuple[str, str], Tensor] = {}
        self.evidence: Evidence = defaultdict(Counter)
        self.attacks_run: set[str] = set()
        self._known = dict.fromkeys(protocol.norms, torch.zeros_like(self.referee.correct))
        self._reached = x.clone()  # where the latest attack on each example ended
        # Per threat, the least share of each example's margin that any claim left: who is nearest to breaking.
        self._margin_left: dict[Threat, Tensor] = defaultdict(lambda: torch.ones_like(y, dtype=x.dtype))
        # Per threat, the examples with a point on which the surrogate, if there is one, is wrong.
        self._fools_surrogate: dict[Threat, Tensor] = defaultdict(
            lambda: torch.zeros_like(y, dtype=torch.bool)
        )

    def run(self, safe: dict[str, Tensor], known: dict[str, Tensor]) -> None:
        """Run every attack. `safe` holds proved radii [N], and no effort is spent on budgets within them.

        After a solver, none is spent on the examples [N] whose margins are `known` either, nor on the audit.
        """
        protocol, suite = self.protocol, self.protocol.suite
        correct = self.referee.correct.nonzero()[:, 0]
        solved, self._known = bool(known), known or self._known
        for rows in (
            correct[:_GRADIENT_SAMPLE].split(self.model.batch_size) if len(correct) and not solved else ()
        ):
            x, y = self.referee.x[rows], self.referee.y[rows]
            self.evidence[None, None].update(check_gradients(self.plain, x, y))
        for norm in protocol.margins:
            for entry, estimator in self._runs(norm, *roles_in("margins")):
                self._attack(entry, correct[~self._known[norm][correct]], protocol.threat(norm), estimator)
            if solved:
                continue
            typical = self.referee.distance[norm][correct].nanmedian().nan_to_num(math.inf, math.inf).item()
            adversarial, counts = self.referee.adversarial[norm], self.evidence[norm, None]
            self._test_gradients(correct, adversarial, protocol.threat(norm, typical), counts)
        for norm in protocol.threats:
            threats = self._threats(norm)
            for entry in suite.select(norm, *roles_in("comparison")):
                # Without gradients, FGSM and PGD would only repeat the clean accuracy beside an exact figure.
                if not solved or self.estimators or entry.gradient_free or not entry.shipped_in:
                    self._compare(entry, norm, threats)
            if self.transfer:
                self.alone["transfer", norm] = self.referee.unbroken()
            for threat, skipped in self._largest_first(norm, safe):
                self._worst_case(threat, skipped)
            if threats and not solved:
                self._try_unlimited(threats[-1])
        for entry in suite.entries:
            if entry.turn.phase == "last":
                self._follow_up(entry, safe)
        self.evidence[None, None].update(unstable=self.referee.confirm())
        for threat in (threat for norm in protocol.threats for threat in self._threats(norm)):
            self._count_untransferred(threat)
        for norm in known:
            self.evidence[norm, None]["stopped"] = int((~known[norm]).sum())
            for eps in set(protocol.threats.get(norm, ())):
                left = ~known[norm] & (safe[norm] <= eps) & (self.referee.distance[norm] > eps)
                self.evidence[norm, eps]["stopped"] = int(left.sum())
        for (_, norm), distance in self.alone.items():
            distance.clamp_(min=self.referee.distance[norm])

    def _threats(self, norm: str) -> list[Threat]:
        """The budgets above 0 in that norm, smallest first."""
        return [
            self.protocol.threat(norm, eps) for eps in sorted(set(self.protocol.threats[norm])) if eps > 0
        ]

    def _largest_first(self, norm: str, safe: dict[str, Tensor]) -> Iterator[tuple[Threat, Tensor]]:
        """Yield each budget with the examples [N] to skip: those proved safe, or left unbroken at the one before.

        Surviving is the costly outcome, and in this order each example pays for it only once.
        """
        settled = self._known[norm]
        for threat in reversed(self._threats(norm)):
            yield threat, settled | (safe[norm] >= threat.eps if norm in safe else False)
            settled = self._known[norm] | (self.referee.distance[norm] > threat.eps)

    def _runs(self, norm: str, *roles: Role) -> list[tuple[SuiteEntry, Target]]:
        """Pair the entries of those roles with the gradient estimators to run them on."""
        on_table = self.protocol.threat(norm).discrete or (self.referee.x.ndim == 2 and not self.estimators)
        entries = self.protocol.suite.select(norm, *roles, on_table=on_table)
        return [(entry, estimator) for entry in entries for estimator in self._estimators_for(entry, norm)]

    def _estimators_for(self, entry: SuiteEntry, norm: str) -> list[Target]:
        """Every gradient estimator for an attack that uses gradients, and else the model, or nothing to skip it."""
        if self.estimators and not entry.gradient_free:
            threat = self.protocol.threat(norm)
            jitter = threat.norm.is_sparse and entry.smooths_gradients
            return self.estimators + [Jittered(inner, threat) for inner in self.estimators if jitter]
        if self.estimators or not entry.shipped_in or entry.role in ("compare", "cascade", "margin"):
            return [self.model]
        # More steps cannot make up for a missing gradient, and the row search has covered a narrow table.
        narrow = is_narrow(self.referee.x.shape[1:], self.protocol)
        return [self.model] if entry.gradient_free and not narrow else []

    def _test_gradients(self, rows: Tensor, points: Tensor, threat: Threat, counts: Counter[str]) -> None:
        """Count how true the gradients are at the points that the attacks reached, for a few of `rows`."""
        rows = rows[:: max(1, len(rows) // _AGREEMENT_SAMPLE)][:_AGREEMENT_SAMPLE]
        if len(rows):
            with seeded(self.seed, "gradient test", device=rows.device):
                cosine = gradient_agreement(
                    self.model, self.estimators, points[rows], self.referee.y[rows], threat
                )
            counts.update(tested=len(rows), agreement=round(1000 * cosine * len(rows)))

    def _attack(
        self,
        entry: SuiteEntry,
        rows: Tensor,
        threat: Threat,
        estimator: Target | None = None,
        referee: Referee | None = None,
    ) -> Tensor:
        """Attack those rows. Returns each one's distance [N] if the referee accepts its point, and else infinity."""
        referee, estimator = referee or self.referee, estimator or self.plain
        if not len(rows):
            return torch.zeros(0, dtype=torch.float64, device=rows.device)
        self.attacks_run.add(entry.name)
        threat = replace(threat, eps=math.inf) if entry.minimum_norm else threat
        name = estimator.seed_name(entry.name)
        with seeded(self.seed, name, threat.norm, threat.eps, int(rows[0]), device=rows.device):
            try:
                attack = entry.spec.build()
                points = self.remembered(
                    lambda: attack(estimator, referee.x[rows], referee.y[rows], threat=threat)
                )
            except BenchError:
                raise
            except (Exception, SystemExit) as error:
                raise EvaluationError(f"the attack {entry.name} failed: {describe(error)}") from error
        verdicts = referee.judge(rows, points, threat)
        if referee is self.referee:
            self._margin_left[threat][rows] = self._margin_left[threat][rows].minimum(verdicts.margin_left)
            self._reached[rows] = verdicts.points
            if estimator.surrogate and entry.role != "margin":
                self._fools_surrogate[threat][rows] |= (
                    estimator.surrogate.scores(verdicts.points).argmax(1) != referee.y[rows]
                )
            # NaN gradients fault a compared attack, and `zero-gradients` says so.
            relied_on = entry.role != "compare" or not self.protocol.suite.select(threat.norm, "cascade")
            invalid = int((~verdicts.finite).sum()) * relied_on
            self.evidence[threat.norm, None].update(claims=len(rows), invalid=invalid)
        return verdicts.distance

    def _compare(self, entry: SuiteEntry, norm: str, threats: list[Threat]) -> None:
        """Run a compared attack at each budget. The smallest goes first, since its successes count in all."""
        distance = self.alone[entry.name, norm] = self.referee.unbroken()
        for threat in threats[:1] if entry.minimum_norm else threats:
            rows = (distance > threat.eps).nonzero()[:, 0]
            distance[rows] = distance[rows].minimum(self._attack(entry, rows, threat))

    def _worst_case(self, threat: Threat, skipped: Tensor) -> None:
        counts = self.evidence[threat.norm, threat.eps]
        for entry, estimator in self._runs(threat.norm, *roles_in("worst case")):
            self._attack_unbroken(entry, estimator, threat, skipped)
        if self.transfer:
            counts["black_box"] += self._transfer(self.transfer, threat)
        rows = self.referee.survivors(threat)
        self._test_gradients(rows[~skipped[rows]], self._reached, threat, counts)
        self._count_untransferred(threat)
        if distrusts_gradients(counts, len(skipped)):
            for entry, estimator in self._runs(threat.norm, *roles_in("worst case", misled=True)):
                self._attack_unbroken(entry, estimator, threat, skipped)

    def _count_untransferred(self, threat: Threat) -> None:
        """Count the examples that are broken on the surrogate, and so far not on the model."""
        left = self._fools_surrogate[threat][self.referee.survivors(threat)]
        self.evidence[threat.norm, threat.eps]["untransferred"] = int(left.sum())

    def _follow_up(self, entry: SuiteEntry, safe: dict[str, Tensor]) -> None:
        """Run one entry at every budget, largest first, on what all the entries before it have left."""
        for norm in (norm for norm in self.protocol.threats if norm in entry.norms):
            for threat, skipped in self._largest_first(norm, safe):
                counts = self.evidence[norm, threat.eps]
                misled = distrusts_gradients(Counter({**counts, "recheck": 0}), len(skipped))
                if misled or not entry.turn.only_if_misled:
                    for estimator in self._estimators_for(entry, norm):
                        self._attack_unbroken(entry, estimator, threat, skipped)

    def _attack_unbroken(self, entry: SuiteEntry, estimator: Target, threat: Threat, skipped: Tensor) -> None:
        """Attack the unbroken examples in chunks, nearest first, while any break, and count those for the audit."""
        rows = self.referee.survivors(threat)
        rows = rows[~skipped[rows]]
        rows = rows[self._margin_left[threat][rows].argsort(stable=True)]
        counts = self.evidence[threat.norm, threat.eps]
        for chunk in rows.split(max(SMALLEST_CHUNK, math.ceil(entry.share * len(rows)))):
            broke = int((self._attack(entry, chunk, threat, estimator) <= threat.eps).sum())
            if not broke:
                break
            counts["black_box"] += broke if entry.gradient_free else 0
            counts["recheck"] += broke if entry.role == "recheck" else 0

    def _transfer(self, transfer: Transfer, threat: Threat) -> int:
        referee, before = self.referee, len(self.referee.survivors(threat))
        points = transfer.points(referee.x, referee.y, threat, self.model.batch_size)
        verdicts = referee.judge(torch.arange(len(points), device=points.device), points, threat)
        self.alone["transfer", threat.norm] = self.alone["transfer", threat.norm].minimum(verdicts.distance)
        return before - len(referee.survivors(threat))

    def _try_unlimited(self, threat: Threat) -> None:
        """Attack a few unbroken examples with an unlimited budget, for the audit. The points are not kept."""
        rows = self.referee.survivors(threat)[:_UNLIMITED_SAMPLE]
        if not len(rows) or threat.constraints:  # under which an example may well be unbreakable
            return
        x = self.referee.x[rows]
        whole = replace(threat, eps=threat.norm.diameter(threat.bounds, x[0].numel()))
        referee = Referee(self.model, x, self.referee.y[rows], (threat.norm,))
        # The cascade goes first because it stops as soon as it succeeds.
        for entry, estimator in self._runs(threat.norm, "cascade") + self._runs(threat.norm, "compare"):
            attacked = self.plain if entry.role == "compare" else estimator
            self._attack(entry, referee.survivors(whole), whole, attacked, referee)
        self.evidence[threat.norm, None].update(
            unlimited=len(rows), unlimited_left=len(referee.survivors(whole))
        )
