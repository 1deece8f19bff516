"""The certifier for networks: bounds on the graph that is traced from the model."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.bounds import Effort, Graph, Prover, Region, UnsupportedError, trace
from robustbench_lm.bounds.exact import check_solvable, decide
from robustbench_lm.bounds.radius import largest_radius
from robustbench_lm.evaluation.audit import NO_EXACT_STEP, NOT_CERTIFIED, AuditWarning
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.models.table_input import affine_decoding
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import LINF, get_norm

#: How far the graph's outputs may be from the model's, as a share of the largest logit.
_AGREEMENT = 1e-4


class TracedCertifier:
    """Proves what it can of one model. If it cannot, `prover` is None and `findings` says why."""

    complete = in_closed_form = False

    def __init__(self, model: Target, x: Tensor, protocol: Protocol, shrink: int = 1) -> None:
        """Trace the model, and compare the graph with it around the few inputs `x` [N, ...].

        Its batches are `shrink` times smaller than usual.
        """
        protocol.check_exact_step()
        self.model, self.protocol = model, protocol
        self.prover: Prover | None = None
        self.exact_seconds: float | None = None
        self.scale, self.known = 0.0, dict[str, Tensor]()
        self.findings: list[AuditWarning] = []
        with seeded(0, "certification", device=x.device):
            try:
                with affine_decoding(model.model):
                    graph = trace(model.model, x[0].to(model.description.dtype))
            except UnsupportedError as error:
                self._give_up(str(error))
                return
            self.prover = Prover(graph, x[0])
            self.prover.work_per_batch //= shrink
            for share in (0.01, 0.1, 1):
                self.check(protocol.threat(LINF).jitter(x, share))
        if self.prover and protocol.exact_seconds:
            try:
                check_solvable(graph)
                self.exact_seconds = protocol.exact_seconds
            except UnsupportedError as error:
                self.findings.append(
                    AuditWarning(NO_EXACT_STEP, f"The exact step was left out: {error}.", LINF)
                )

    def _give_up(self, reason: str) -> None:
        self.prover, self.findings = None, [AuditWarning(NOT_CERTIFIED, f"Not certified: {reason}.")]

    def check(self, x: Tensor) -> None:
        """Give up, for every block, unless the graph gives the model's own outputs at `x`."""
        if self.prover is None:
            return
        graph = self.prover.graph
        logits, scores = self.model.in_batches(graph, x), self.model.scores(x).double()
        # The probe sets a least scale, since a logit on the boundary is zero and its rounding is not.
        largest = logits.abs().amax().item()
        self.scale = self.scale or largest
        allowed = _AGREEMENT * (max(self.scale, largest) + (graph.squash is not None))
        if not (_disagreement(graph, logits, scores) <= allowed).all():
            self._give_up("the graph that was traced does not give the model's outputs")

    def before_attacks(self, referee: Referee, advance: Callable[[float], None]) -> dict[str, Tensor]:
        """Prove radii [N] with the cheap bounds. These use no attack's result, so the attacks can check them."""
        self.check(referee.x)
        if self.prover is None:
            return {}
        lower = {norm: torch.zeros_like(referee.distance[norm]) for norm in referee.norms}
        for norm, radii in lower.items():
            self._climb(self.prover, referee, norm, radii, Effort.LINEAR)
        return lower

    def after_attacks(self, referee: Referee, lower: dict[str, Tensor]) -> dict[str, Tensor]:
        """Raise `lower` with the dearer bounds, on what is neither proved nor broken. Gives float32 [N]."""
        for norm, radii in lower.items():
            self.check(referee.adversarial[norm])
            if self.prover is None:
                return {}
            if self.prover.has_slopes:
                self._climb(self.prover, referee, norm, radii, Effort.ALL_SLOPES)
            if norm in self.protocol.margins or not self.prover.graph.activations:
                rows = referee.correct.nonzero()[:, 0]
                if len(rows):
                    region = self._region(referee.x[rows], radii[rows], norm)
                    radii[rows] = largest_radius(self.prover, region, referee.y[rows])
            if get_norm(norm).is_box and self.exact_seconds:
                self._solve(self.prover, referee, radii, self.exact_seconds)
        return {norm: _rounded_down(radii) for norm, radii in lower.items()}

    def _region(self, x: Tensor, radius: Tensor, norm: str) -> Region:
        return Region(x.double(), radius, get_norm(norm), self.protocol.bounds, self.protocol.constraints)

    def _budgets(self, referee: Referee, norm: str) -> Iterator[tuple[float, Region]]:
        """Yield each eps, smallest first, with a region just larger, since the margin must exceed eps in float32."""
        for eps in sorted(set(self.protocol.threats.get(norm, ()))):
            radius = torch.tensor(eps * (1 + 2**-22) + 1e-30, dtype=torch.float32).item()
            yield eps, self._region(referee.x, torch.full_like(referee.distance[norm], radius), norm)

    def _climb(self, prover: Prover, referee: Referee, norm: str, radii: Tensor, effort: Effort) -> None:
        hopeful = referee.correct
        for eps, region in self._budgets(referee, norm):
            rows = (hopeful & (radii <= eps) & (referee.distance[norm] > eps)).nonzero()[:, 0]
            rows = rows[prover.margins(region[rows], referee.y[rows], effort).amin(1) > 0]
            radii[rows] = region.radius[rows]
            hopeful = radii > eps

    def _solve(self, prover: Prover, referee: Referee, radii: Tensor, seconds: float) -> None:
        for eps, region in self._budgets(referee, LINF):
            for row in ((radii <= eps) & (referee.distance[LINF] > eps)).nonzero():
                y = referee.y[row]
                margins, order = prover.margins(region[row], y, Effort.ALL_SLOPES)[0].sort()
                decision = decide(
                    prover.enclose(region[row]), y, prover.target_classes(y)[0, order[margins <= 0]], seconds
                )
                if decision.safe:
                    radii[row] = region.radius[row]
                elif decision.point is not None:
                    referee.judge(row, decision.point, self.protocol.threat(LINF, eps))


def _disagreement(graph: Graph, logits: Tensor, scores: Tensor) -> Tensor:
    if graph.squash is None:
        return (logits - scores).abs()
    # Probabilities are compared, since their logarithms may have underflowed.
    return (logits.softmax(1) - (scores.exp() if graph.squash == "log_softmax" else scores)).abs()


def _rounded_down(radii: Tensor) -> Tensor:
    rounded = radii.float()
    return rounded.where(rounded <= radii, rounded.nextafter(torch.zeros_like(rounded)))
