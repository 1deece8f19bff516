"""`l0` against adv-lib's and Foolbox's L0 attacks, and `patch` against PGD at every position.

adv-lib's own dependencies are not needed: pip install --no-deps adv-lib
"""

import sys
from unittest.mock import MagicMock

import foolbox
import torch
from patch_pgd import survives_every_position
from subjects import chosen_subjects, timed
from torch import Tensor, nn

from robustbench_lm import evaluate

sys.modules.setdefault("visdom", MagicMock())  # which adv-lib imports only to draw its progress
from adv_lib.attacks import sigma_zero  # noqa: E402


def _fmn(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return foolbox.attacks.L0FMNAttack(steps=1000)(foolbox.PyTorchModel(model, (0, 1)), x, y, epsilons=None)[
        0
    ]


def _pixels(model: nn.Module, points: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """How many pixels each adversarial example changes. Infinite where it is none."""
    changed = (points != x).any(1).flatten(1).sum(1).float()
    return changed.where(model(points).argmax(1) != y, torch.inf).where(model(x).argmax(1) == y, 0)


def main() -> None:
    print(
        "L0 cells are ours / sigma-zero / FMN, both with 1,000 steps. Patch cells are ours / PGD-20 everywhere.\n"
    )
    print("| model | k | broken | seconds | side | broken | seconds | times as fast |")
    print("|---" * 8 + "|")
    for subject in chosen_subjects(__doc__):
        model, x, y = subject.model.requires_grad_(False), subject.x, subject.y
        timed(evaluate, model, x[:4], y[:4], threat="l0", eps=1)  # imports and first calls are not timed
        peers = [timed(attack, model, x, y) for attack in (sigma_zero, _fmn)]
        pixels = [_pixels(model, points, x, y) for points, _ in peers]
        # A level at which the better peer breaks about half of the examples, since there attacks differ most.
        k = min(int(found[found > 0].median().clamp_max(100)) for found in pixels)
        sparse, sparse_seconds = timed(evaluate, model, x, y, threat="l0", eps=k)
        side = 2 if x.shape[1] == 3 else 3
        patch, seconds = timed(evaluate, model, x, y, threat="patch", eps=side)
        everywhere, their_seconds = timed(survives_every_position, model, x, y, side)
        cells = [
            subject.name,
            k,
            " / ".join(
                str(int(broken.sum())) for broken in (~sparse.robust, *(found <= k for found in pixels))
            ),
            " / ".join(f"{taken:.1f}" for taken in (sparse_seconds, *(taken for _, taken in peers))),
            side,
            f"{int((~patch.robust).sum())} / {int((~everywhere).sum())}",
            f"{seconds:.1f} / {their_seconds:.0f}",
            f"{their_seconds / seconds:.0f}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
