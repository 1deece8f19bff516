"""A suite on all 10,000 MNIST test images of `mnist_cnn_trades` at Linf 0.3, as in its authors' challenge.

Each block of images is saved when it ends, and running again resumes.
"""

import argparse
from pathlib import Path

import published
import torch
from safetensors.torch import load_file, save_file
from subjects import timed
from torch import Tensor, nn

from robustbench_lm import evaluate
from robustbench_lm.attacks import load_suite
from robustbench_lm.store import content_key

MODEL, EPS, BLOCK = "mnist_cnn_trades", 0.3, 1000


def attack(model: nn.Module, x: Tensor, y: Tensor, suite: str) -> dict[str, Tensor]:
    result, seconds = timed(evaluate, model, x, y, eps=EPS, suite=suite)
    for warning in result.warnings:
        print(warning)
    spent = {"seconds": seconds, "backward": result.backward_passes}
    return {"points": result.adversarial.contiguous()} | {key: torch.tensor(v) for key, v in spent.items()}


def count_broken(model: nn.Module, x: Tensor, y: Tensor, points: Tensor) -> int:
    """Count the points that are valid and misclassified, with nothing of the package's own."""
    allowed = ((points.double() - x.double()).abs() <= EPS) & (points >= 0) & (points <= 1)
    with torch.no_grad():
        return int((allowed.flatten(1).all(1) & (model(points).argmax(1) != y)).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="thorough")
    parser.add_argument("--out", type=Path, default=Path("reports/challenge"))
    options = parser.parse_args()
    folder = options.out / content_key(load_suite(options.suite))[:12]
    folder.mkdir(parents=True, exist_ok=True)
    # The same weights, in the layout in which a CPU convolves and pools them fastest.
    model = published.load(MODEL).to(memory_format=torch.channels_last)
    images, labels = published.examples(MODEL)
    broken, seconds = 0, 0.0
    for number, (x, y) in enumerate(zip(images.split(BLOCK), labels.split(BLOCK), strict=True)):
        path = folder / f"{number}.safetensors"
        if not path.exists():
            save_file(attack(model, x, y, options.suite), path)
        block = load_file(path)
        here = count_broken(published.load(MODEL), x, y, block["points"])
        broken, seconds = broken + here, seconds + block["seconds"].item()
        print(
            f"block {number}: {here} broken, {block['backward'] / len(x):.0f} backward passes per image",
            flush=True,
        )
    print(f"{broken} broken, robust accuracy {1 - broken / len(images):.2%}, {seconds:.0f} s")


if __name__ == "__main__":
    main()
