"""Examples broken on five seeds, against the `autoattack` suite, on small PGD-trained CNNs at Linf 0.3."""

import published
import trained
from subjects import timed

from robustbench_lm import evaluate

EXAMPLES = 200


def broken(name: str, suite: str, seed: int = 0) -> int:
    x, y = (values[:EXAMPLES] for values in published.examples(name))
    result, _ = timed(evaluate, trained.load(name), x, y, eps=0.3, suite=suite, seed=seed)
    return int((~result.robust).sum())


def main() -> None:
    print("| model | AutoAttack | `fast` | `standard` |\n|---|--:|---|---|")
    for name in ("mnist_narrow_pgd", "mnist_pooled_pgd"):
        ours = [
            ", ".join(str(broken(name, suite, seed)) for seed in range(5)) for suite in ("fast", "standard")
        ]
        print(f"| {name} | {broken(name, 'autoattack')} | {' | '.join(ours)} |", flush=True)


if __name__ == "__main__":
    main()
