"""Smoothing certificates that stop early, against Cohen et al.'s 100 + 100,000 draws for each example."""

import published
import torch
import torch.nn.functional as F
from scipy import stats
from subjects import timed
from torch import Tensor, nn

from robustbench_lm import evaluate
from robustbench_lm.seeds import seeded

SIGMA, RADII, EXAMPLES, DRAWS = 0.5, (0.5, 1.0, 1.5), 200, 100_000


def _trained() -> nn.Module:
    """An MLP for MNIST, trained under the noise. Its first layer is narrow, so that the fixed draws take minutes."""
    train = published.dataset("mnist").train
    model = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 96), nn.ReLU(), nn.Linear(96, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(train), (3000, 64)):
        x = train.inputs(rows)
        optimizer.zero_grad()
        F.cross_entropy(model(x + SIGMA * torch.randn_like(x)), train.y[rows]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def _fixed_radius(model: nn.Module, image: Tensor, label: int) -> float:
    def answers(count: int) -> Tensor:
        return model(image + SIGMA * torch.randn(count, *image.shape)).argmax(1)

    if answers(100).mode().values != label:
        return 0.0
    hits = sum(int((answers(500) == label).sum()) for _ in range(DRAWS // 500))
    return SIGMA * stats.norm.ppf(stats.beta.ppf(0.001, hits, DRAWS - hits + 1))


def main() -> None:
    with seeded(0, "smoothing"):
        model, (x, y) = _trained(), (part[:EXAMPLES] for part in published.examples("mnist"))
        options = {"norm": "l2", "smooth": SIGMA, "certify": True, "suite": "fgsm"}
        fixed, their_seconds = timed(lambda: torch.tensor(list(map(_fixed_radius, [model] * len(x), x, y))))
    print(
        f"The fixed draws take {their_seconds:.0f} s. Our passes are per example, with FGSM and its votes.\n"
    )
    print("| radii | certified | with fixed draws | passes | times fewer | seconds |\n" + "|---" * 6 + "|")
    for radii in (*zip(RADII), RADII):
        ours, seconds = timed(evaluate, model, x, y, eps=radii, **options)
        theirs, passes = [(fixed > radius).float().mean() for radius in radii], ours.forward_passes / len(x)
        shares = (", ".join(f"{share:.1%}" for share in side) for side in (ours.certified_accuracy, theirs))
        print(
            f"| {list(radii)} | {' | '.join(shares)} | {passes:,.0f} | {DRAWS / passes:.0f} | {seconds:.0f} |"
        )


if __name__ == "__main__":
    main()
