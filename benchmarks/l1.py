"""L1 margins against Foolbox's FMN and EAD, and L1 robust accuracy against adv-lib's APGD and PDPGD.

adv-lib's own dependencies are not needed: pip install --no-deps adv-lib
"""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from subjects import chosen_subjects, timed

from robustbench_lm import evaluate, measure_margins, register

sys.modules.setdefault("visdom", MagicMock())  # which adv-lib imports only to draw its progress
from adv_lib.attacks import apgd, apgd_targeted, pdpgd  # noqa: E402

FOOLBOX = Path(__file__).with_name("fmn-and-ead.yaml")


@register.attack("l1-apgd", norms=["l1"])
def l1_apgd(*, targets: int = 0):
    """100 steps with the schedule of radii, on the cross-entropy or on each of `targets` classes."""

    def attack(model, x, y, *, threat):
        settings = {"eps": threat.eps, "norm": 1, "use_large_reps": True}
        if targets:
            return apgd_targeted(model, x, y, num_targets=targets, **settings)
        return apgd(model, x, y, loss_function="ce", **settings)

    return attack


@register.attack("l1-pdpgd", norms=["l1"], minimum_norm=True)
def l1_pdpgd():
    return lambda model, x, y, *, threat: pdpgd(model, x, y, norm=1, num_steps=500)


def main() -> None:
    print("| model | median margin | seconds | times as fast | eps | broken | only adv-lib | seconds |")
    print("|---" * 8 + "|")
    for subject in chosen_subjects(__doc__):
        model, x, y = subject.model, subject.x, subject.y
        timed(evaluate, model, x[:4], y[:4], norm="l1", eps=1)  # imports and first calls are not timed
        (ours, fast), (peer, slow) = (
            timed(measure_margins, model, x, y, norm="l1", suite=suite) for suite in ("standard", FOOLBOX)
        )
        # A budget at which about half of the examples break, since there the attacks differ most.
        eps = float(f"{ours.upper.minimum(peer.upper)[ours.upper > 0].median():.2g}")
        (broken, seconds), (theirs, their_seconds) = (
            timed(evaluate, model, x, y, norm="l1", eps=eps, suite=suite)
            for suite in ("standard", Path(__file__).with_name("apgd-and-pdpgd.yaml"))
        )
        cells = [
            subject.name,
            f"{ours.upper.median():.3f} / {peer.upper.median():.3f}",
            f"{fast:.1f} / {slow:.0f}",
            f"{slow / fast:.0f}",
            f"{eps:g}",
            f"{int((~broken.robust).sum())} / {int((~theirs.robust).sum())}",
            str(int(torch.sum(broken.robust & ~theirs.robust))),
            f"{seconds:.1f} / {their_seconds:.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
