"""Put the claims of a threat that is no norm before the referee, for one block of examples."""

from functools import partial

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.gradient_estimators import BlackBox
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation.audit import distrusts_gradients
from robustbench_lm.evaluation.block_work import BlockWork
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import LINF
from robustbench_lm.threat_models import ThreatModel, threat_code


def try_threat(work: BlockWork, name: str, threat: ThreatModel) -> None:
    levels = sorted(set(work.protocol.threats[name]))
    with seeded(work.seed, "threat", name, device=work.referee.x.device):
        _try_listed(work, name, threat, levels)
        if threat.searches:
            _search(work, name, threat, levels)


def _try_listed(work: BlockWork, name: str, threat: ThreatModel, levels: list[float]) -> None:
    """Try each listed claim once, smallest first, on the examples that no smaller one has broken."""
    referee, tried = work.referee, set[str]()
    for level in levels:
        with seeded(0, "claims"):
            claims = threat.claims(level)
        if claims is None:
            continue
        due, texts = work.is_due("claims", name, level), list(map(str, claims.tolist()))
        claims, last = claims.to(referee.x.device), len(claims) - 1
        with located(f"the threat {name}"), threat_code():
            sizes = [float(threat.size(referee.x[:1], claim[None])) for claim in claims]
        for number in sorted(range(len(claims)), key=sizes.__getitem__) if due else ():
            alone = threat.scored_alone and number == last
            wanted = (referee.distance[name] > sizes[number]) & (texts[number] not in tried)
            if len(rows := (wanted | alone).nonzero()[:, 0]):
                each = claims[number].expand(len(rows), *claims.shape[1:])
                right = referee.judge_claims(name, threat, rows, each, searched=False)
                work.at_level |= {(name, level): right} if alone else {}
        tried.update(texts)


def _search(work: BlockWork, name: str, threat: ThreatModel, levels: list[float]) -> None:
    """Attack at the largest level first. What survives there is not attacked at a smaller one."""
    referee, settled = work.referee, torch.zeros_like(work.referee.correct)

    def left(level: float) -> Tensor:
        return ((referee.distance[name] > level) & ~settled).nonzero()[:, 0]

    def attack(model: Target, level: float) -> None:
        if not len(rows := left(level)):
            return
        search = partial(threat.attack, model, referee.x[rows], referee.y[rows], level)
        claims = work.attack(name, search, model.seed_name(name), level)
        if not (isinstance(claims, Tensor) and claims.shape[:1] == rows.shape):
            raise InputError(
                f"the threat {name}: `attack` must return a tensor with one claim for each example"
            )
        referee.judge_claims(name, threat, rows, claims.detach().to(rows.device), searched=True)

    for level in reversed(levels):
        if level and work.is_due("attack", name, level):
            for estimator in work.estimators:
                attack(estimator, level)
            counts, (low, high) = work.evidence[name, level], work.protocol.threat(LINF).bounds
            work.test_gradients(left(level), referee.x, work.protocol.threat(LINF, (high - low) / 10), counts)
            if not work.estimators or distrusts_gradients(counts, len(settled)):
                attack(BlackBox(work.model), level)
        settled = referee.distance[name] > level
