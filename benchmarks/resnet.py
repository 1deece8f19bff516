"""`fast` against torchattacks' PGD-20, on a ResNet-20 at a budget that it survives on about half of its images."""

import published
import torchattacks
import trained
from subjects import timed

from robustbench_lm import evaluate

NAME, EXAMPLES, EPS = "cifar10_full_resnet20", 200, 0.2 / 255


def main() -> None:
    model, (x, y) = trained.load(NAME), (part[:EXAMPLES] for part in published.examples(NAME))
    timed(evaluate, model, x[:2], y[:2], eps=EPS, suite="fast")  # imports and first calls are not timed
    ours, seconds = timed(evaluate, model, x, y, eps=EPS, suite="fast")
    points, their_seconds = timed(torchattacks.PGD(model, EPS, EPS / 4, steps=20), x, y)
    theirs = (model(points).argmax(1) == y).float().mean()
    print(
        f"Of {ours.clean_accuracy:.1%}, `fast` leaves {ours.robust_accuracy[0]:.1%} and PGD-20 {theirs:.1%}."
    )
    print(f"{seconds:.1f} s against {their_seconds:.1f} s: {seconds / their_seconds:.2f} of its time.")


if __name__ == "__main__":
    main()
