"""Run a suite on one block of examples, and gather the evidence that the audit weighs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_lm.attacks import SuiteEntry, Target
from robustbench_lm.attacks.descent import SMALLEST_CHUNK
from robustbench_lm.attacks.fast_copy import FastCopy
from robustbench_lm.attacks.gradient_estimators import Jittered
from robustbench_lm.attacks.suite import Role, roles_in
from robustbench_lm.evaluation.audit import check_gradients, distrusts_gradients
from robustbench_lm.evaluation.block_work import BlockWork
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.threat import Threat, per_example

_GRADIENT_SAMPLE = 64
_BISECTIONS = 5
_UNLIMITED_SAMPLE = 8
_NARROW_TABLE = 20
#: A textbook attack cannot break an example on which ours have left more than this share of the logit margin.
_OUT_OF_REACH = 0.1


def is_narrow(shape: tuple[int, ...], protocol: Protocol) -> bool:
    """Whether inputs of that shape are rows with so few columns that the row search covers them."""
    valid = protocol.constraints
    return len(shape) == 1 and (valid.changeable if valid else shape[0]) <= _NARROW_TABLE


class Cascade:
    """Runs a suite in the norms. The referee then holds the worst case, and `work.alone` each compared attack's."""

    def __init__(self, work: BlockWork, transfer: Transfer | None) -> None:
        self.work, self.transfer, self.referee, self.protocol = work, transfer, work.referee, work.protocol
        self.model, self.estimators, self.evidence = work.model, work.estimators, work.evidence
        #: What textbook attacks get: the model as it is, unless only a surrogate has gradients.
        lent = (estimator for estimator in self.estimators if estimator.surrogate)
        self.plain = self.model if self.model.has_gradients else next(lent, self.model)
        #: The same for attacks that need only its outputs, which a copy gives sooner.
        self.fastest = next((one for one in self.estimators if isinstance(one, FastCopy)), None)
        self._known = dict.fromkeys(self.protocol.norms, torch.zeros_like(self.referee.correct))
        self._escalated: dict[Threat, set[str]] = defaultdict(set)
        self._reached = self.referee.x.clone()  # where the latest attack on each example ended
        # Per threat, the examples with a point on which the surrogate, if there is one, is wrong.
        self._fools_surrogate: dict[Threat, Tensor] = defaultdict(
            lambda: torch.zeros_like(self.referee.correct)
        )

    def run(self, safe: dict[str, Tensor], known: dict[str, Tensor]) -> None:
        """Run every attack. `safe` holds proved radii [N], and no effort is spent on budgets within them.

        After a solver, none is spent on the examples [N] whose margins are `known` either, nor on the audit.
        """
        work, protocol, suite = self.work, self.protocol, self.protocol.suite
        correct = self.referee.correct.nonzero()[:, 0]
        solved, self._known = bool(known), known or self._known
        if protocol.norms and len(correct) and not solved and work.is_due("textbook gradients"):
            for rows in correct[:_GRADIENT_SAMPLE].split(self.model.batch_size):
                x, y = self.referee.x[rows], self.referee.y[rows]
                self.evidence[None, None].update(check_gradients(self.fastest or self.plain, x, y))
        for norm in protocol.margins:
            self._margins(norm, correct, audited=not solved)
        for norm in protocol.budgets:
            shared = (entry.counts_as for entry in suite.select(norm, "cascade"))
            for figure in filter(None, (*shared, "transfer" if self.transfer else None)):
                work.alone.setdefault((figure, norm), self.referee.unbroken())
            if not self._leading(norm):  # so that a search is not credited with what any gradient would break
                self._comparison(norm, solved=solved)
            for threat, skipped in self._largest_first(norm, safe):
                self._worst_case(threat, skipped)
        for norm in protocol.budgets:
            if self._leading(norm):
                self._comparison(norm, solved=solved)
            if (threats := self._threats(norm)) and not solved and work.is_due("unlimited budget", norm):
                self._try_unlimited(threats[-1])
        for entry in suite.entries:
            if entry.turn.phase == "last":
                self._follow_up(entry, safe)
        for norm in protocol.margins:
            self._measure_margins(norm, correct, further=True)

    def finish(self, safe: dict[str, Tensor], known: dict[str, Tensor]) -> None:
        """Count what is left for the audit, once the referee has confirmed its points."""
        for threat in (threat for norm in self.protocol.budgets for threat in self._threats(norm)):
            self._count_untransferred(threat)
        for norm in known:
            self.evidence[norm, None]["stopped"] = int((~known[norm]).sum())
            for eps in set(self.protocol.threats.get(norm, ())):
                left = ~known[norm] & (safe[norm] <= eps) & (self.referee.distance[norm] > eps)
                self.evidence[norm, eps]["stopped"] = int(left.sum())
        for (_, norm), distance in self.work.alone.items():
            distance.clamp_(min=self.referee.distance[norm])

    def _leading(self, norm: str) -> list[SuiteEntry]:
        """The entries that seek the worst case with gradients."""
        return [entry for entry in self.protocol.suite.select(norm, "cascade") if not entry.gradient_free]

    def _measure_margins(self, norm: str, correct: Tensor, *, further: bool) -> None:
        """Run the suite's first minimum-norm attack, or else the `further` ones. Those go last, so that suites nest."""
        others = self.protocol.suite.select(norm, *roles_in("margins"))[1:]
        for entry, estimator in self._runs(norm, *roles_in("margins")):
            if (entry in others) == further and self.work.is_due(entry.name, norm):
                self._attack(
                    entry, correct[~self._known[norm][correct]], self.protocol.threat(norm), estimator
                )

    def _margins(self, norm: str, correct: Tensor, *, audited: bool) -> None:
        referee, anywhere = self.referee, self.protocol.threat(norm)
        self._measure_margins(norm, correct, further=False)
        if not (audited and self.work.is_due("margins' gradients", norm)):
            return
        if referee.is_random and len(rows := correct[referee.distance[norm][correct].isfinite()]):
            # Attacks stop well beyond a noisy boundary, and the vote can tell where it is.
            share, far = torch.ones_like(rows, dtype=referee.x.dtype), referee.adversarial[norm][rows]
            for step in range(1, _BISECTIONS + 1):
                points = referee.x[rows].lerp(far, per_example(share - 0.5**step, far))
                share -= 0.5**step * referee.judge(rows, points, anywhere).distance.isfinite()
        typical = referee.distance[norm][correct].nanmedian().nan_to_num(math.inf, math.inf).item()
        nearby, counts = self.protocol.threat(norm, typical), self.evidence[norm, None]
        self.work.test_gradients(correct, referee.adversarial[norm], nearby, counts)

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
        if self.fastest and entry.gradient_free and entry.shipped_in:
            return [self.fastest]
        if self.estimators and not entry.gradient_free:
            threat = self.protocol.threat(norm)
            jitter = threat.norm.is_sparse and entry.smooths_gradients
            # Other people's attacks get the model itself, on which they may set hooks.
            ours = entry.smooths_gradients or (entry.shipped_in and ":" not in entry.spec.name)
            found = [self.model if one is self.fastest and not ours else one for one in self.estimators]
            return found + [Jittered(inner, threat) for inner in found if jitter]
        if self.estimators or not entry.shipped_in or entry.role in ("compare", "cascade", "margin"):
            return [self.model]
        # More steps cannot make up for a missing gradient, and the row search has covered a narrow table.
        narrow = is_narrow(self.referee.x.shape[1:], self.protocol)
        return [self.model] if entry.gradient_free and not narrow else []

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
        self.work.attacks_run.add(entry.name)
        # A shipped minimum-norm attack may stop once it is within the budget that it is compared at.
        asked, threat = threat, replace(threat, eps=math.inf) if entry.minimum_norm else threat
        asked = asked if entry.shipped_in and entry.role == "compare" else threat
        points = self.work.attack(
            entry.name,
            lambda: entry.spec.build()(estimator, referee.x[rows], referee.y[rows], threat=asked),
            *(estimator.seed_name(entry.name), threat.norm, threat.eps, int(rows[0])),
        )
        verdicts = referee.judge(rows, points, threat)
        if referee is self.referee:
            if (left := self.work.margin_left.get((threat.norm, threat.eps))) is not None:
                left[rows] = left[rows].minimum(verdicts.margin_left)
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

    def _comparison(self, norm: str, *, solved: bool) -> None:
        for entry in self.protocol.suite.select(norm, *roles_in("comparison")):
            # Without gradients, FGSM and PGD would only repeat the clean accuracy beside an exact figure.
            if not solved or self.estimators or entry.gradient_free or not entry.shipped_in:
                self._compare(entry, norm)

    def _compare(self, entry: SuiteEntry, norm: str) -> None:
        """Run a compared attack at each budget. The smallest goes first, since its successes count in all.

        It starts with the examples within its reach, and gets the rest too if it breaks any that had survived.
        """
        distance = self.work.alone.setdefault((entry.name, norm), self.referee.unbroken())
        model = self.fastest if entry.shipped_in else None
        tried = torch.zeros_like(
            self.referee.correct
        )  # by a minimum-norm attack, which needs one run for all budgets
        for threat in self._threats(norm):
            if not self.work.is_due(entry.name, norm, threat.eps):
                continue
            survived, due = self.referee.distance[norm] > threat.eps, (distance > threat.eps) & ~tried
            far = survived & self._out_of_reach(entry, threat)
            for part in (due & ~far, due & far):
                rows = part.nonzero()[:, 0]
                distance[rows] = distance[rows].minimum(self._attack(entry, rows, threat, model))
                tried |= part & entry.minimum_norm
                if not (survived & (distance <= threat.eps)).any():
                    break

    def _out_of_reach(self, entry: SuiteEntry, threat: Threat) -> Tensor:
        """Which examples [N] a compared attack can skip if they have survived: none, unless ours can be trusted."""
        trusted = entry.shipped_in and any(leader.shipped_in for leader in self._leading(threat.norm))
        trusted = trusted and not (
            self._is_misled(threat, by_recheck=True) or self.referee.is_random or self.model.width
        )
        return (self.work.margin_left[threat.norm, threat.eps] > _OUT_OF_REACH) & bool(trusted)

    def _worst_case(self, threat: Threat, skipped: Tensor) -> None:
        counts = self.evidence[threat.norm, threat.eps]
        for entry, estimator in self._runs(threat.norm, *roles_in("worst case")):
            if entry.counts_as:
                self._attack_for(entry.counts_as, entry, estimator, threat)
            else:
                self._attack_unbroken(entry, estimator, threat, skipped)
        if self.work.is_due("audit's tests", threat.norm, threat.eps):
            if self.transfer:
                counts["black_box"] += self._transfer(self.transfer, threat)
            rows = self.referee.survivors(threat)
            self.work.test_gradients(rows[~skipped[rows]], self._reached, threat, counts)
        self._count_untransferred(threat)
        self._escalate(threat, skipped)

    def _escalate(self, threat: Threat, skipped: Tensor) -> None:
        """Run each escalation attack, the first time that there is evidence for it.

        If only longer runs have broken more, the gradients are true. Our attacks that replace them are then spared.
        """
        for entry in self.protocol.suite.select(threat.norm, *roles_in("worst case", misled=True)):
            replaces = bool(entry.shipped_in) and not entry.smooths_gradients
            if entry.name not in self._escalated[threat] and self._is_misled(threat, by_recheck=not replaces):
                self._escalated[threat].add(entry.name)
                for estimator in self._estimators_for(entry, threat.norm):
                    self._attack_unbroken(entry, estimator, threat, skipped)

    def _is_misled(self, threat: Threat, *, by_recheck: bool) -> bool:
        """Whether gradients mislead, by this evidence or an earlier evaluation's. The recheck's counts if asked."""
        counts = self.evidence[threat.norm, threat.eps]
        step = "need for escalation" if by_recheck else "need for a last resort", threat.norm, threat.eps
        if distrusts_gradients(
            counts if by_recheck else Counter({**counts, "recheck": 0}), len(self.referee.y)
        ):
            self.work.steps.add(step)
        return step in self.work.steps | self.work.earlier

    def _count_untransferred(self, threat: Threat) -> None:
        """Count the examples that are broken on the surrogate, and so far not on the model."""
        left = self._fools_surrogate[threat][self.referee.survivors(threat)]
        self.evidence[threat.norm, threat.eps]["untransferred"] = int(left.sum())

    def _follow_up(self, entry: SuiteEntry, safe: dict[str, Tensor]) -> None:
        """Run one entry at every budget, largest first, on what all the entries before it have left."""
        for norm in (norm for norm in self.protocol.budgets if norm in entry.norms):
            for threat, skipped in self._largest_first(norm, safe):
                if not entry.turn.only_if_misled or self._is_misled(threat, by_recheck=False):
                    for estimator in self._estimators_for(entry, norm):
                        self._attack_unbroken(entry, estimator, threat, skipped)
                self._escalate(threat, skipped)

    def _attack_unbroken(self, entry: SuiteEntry, estimator: Target, threat: Threat, skipped: Tensor) -> None:
        """Attack the unbroken examples in chunks, nearest first, while any break, and count those for the audit."""
        if not self.work.is_due(entry.name, threat.norm, threat.eps):
            return
        rows = self.referee.survivors(threat)
        rows = rows[~skipped[rows]]
        rows = rows[self.work.margin_left[threat.norm, threat.eps][rows].argsort(stable=True)]
        counts = self.evidence[threat.norm, threat.eps]
        for chunk in rows.split(
            max(SMALLEST_CHUNK, estimator.width // SMALLEST_CHUNK, math.ceil(entry.share * len(rows)))
        ):
            # Tipping a vote that was close already shows no weakness of the attacks before.
            undecided = self.referee.close_vote[threat.norm][chunk] <= threat.eps
            broken = self._attack(entry, chunk, threat, estimator) <= threat.eps
            if not broken.any():
                break
            broke = int((broken & ~undecided).sum())
            counts["black_box"] += broke if entry.gradient_free else 0
            counts["recheck"] += broke if entry.role == "recheck" else 0

    def _attack_for(self, figure: str, entry: SuiteEntry, estimator: Target, threat: Threat) -> None:
        """Attack what the entries of that figure have left, whatever others found. Budgets come largest first."""
        distance = self.work.alone[figure, threat.norm]
        larger = min(
            (eps for eps in self.protocol.threats[threat.norm] if eps > threat.eps), default=math.inf
        )
        if self.work.is_due(entry.name, threat.norm, threat.eps):
            rows = ((distance > threat.eps) & (distance <= larger)).nonzero()[:, 0]
            before = len(self.referee.survivors(threat))
            distance[rows] = distance[rows].minimum(self._attack(entry, rows, threat, estimator))
            broke = before - len(self.referee.survivors(threat))
            self.evidence[threat.norm, threat.eps]["black_box"] += broke * entry.gradient_free

    def _transfer(self, transfer: Transfer, threat: Threat) -> int:
        referee, before = self.referee, len(self.referee.survivors(threat))
        points = transfer.points(referee.x, referee.y, threat, self.model.batch_size)
        verdicts = referee.judge(torch.arange(len(points), device=points.device), points, threat)
        self.work.alone["transfer", threat.norm].clamp_(max=verdicts.distance)
        return before - len(referee.survivors(threat))

    def _try_unlimited(self, threat: Threat) -> None:
        """Attack a few unbroken examples with an unlimited budget, for the audit. The points are not kept."""
        rows = self.referee.survivors(threat)[:_UNLIMITED_SAMPLE]
        if not len(rows) or threat.constraints:  # under which an example may well be unbreakable
            return
        x = self.referee.x[rows]
        whole = replace(threat, eps=threat.norm.diameter(threat.bounds, x[0].numel()))
        referee = self.referee.only(rows, threat.norm)
        # The cascade goes first because it stops as soon as it succeeds.
        for entry, estimator in self._runs(threat.norm, "cascade") + self._runs(threat.norm, "compare"):
            attacked = self.plain if entry.role == "compare" else estimator
            self._attack(entry, referee.survivors(whole), whole, attacked, referee)
        self.evidence[threat.norm, None].update(
            unlimited=len(rows), unlimited_left=len(referee.survivors(whole))
        )
