"""The gate between models that differ only in their seed, and its error rates for single classes.

It trains the models once, as `run-bench run` would, on `mnist-5k`. docs/gate.md has the method and the figures.
"""

import argparse
from dataclasses import replace
from itertools import permutations

import numpy as np

from robustbench_lm import run
from robustbench_lm.gate import CheckResult
from robustbench_lm.gate.decision import Pair, decide, fallen_classes
from robustbench_lm.gate.metrics import Limits, promised
from robustbench_lm.gate.soundness import Side
from robustbench_lm.results.trials import TrialResults

EPS = 0.06
STUDY = {
    "name": "reseeded",
    "dataset": "mnist-5k",
    "model": "mlp",
    "methods": ["cross-entropy"],
    "seeds": list(range(8)),
    "evaluate": {
        "suite": "fast",
        "threats": {"linf": EPS},
        "margins": "linf",
        "examples": 1000,
        "transfer": False,
    },
}
RECIPES = {
    "the default": {},
    "median_margin=0.12": {"median_margin": 0.12},
    "median_margin=0.12, robust_accuracy=0.06": {"median_margin": 0.12, "robust_accuracy": 0.06},
    "median_margin=0.15, robust_accuracy=0.1, clean_accuracy=0.03": {
        "median_margin": 0.15,
        "robust_accuracy": 0.1,
        "clean_accuracy": 0.03,
    },
}


def with_margins(trial: TrialResults, margin: np.ndarray) -> TrialResults:
    examples = trial.examples["linf"]
    changed = replace(examples, margin=margin, prediction=np.where(margin > 0, examples.label, -1))
    return replace(trial, examples={"linf": changed}).take(np.arange(len(margin)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=500)
    repeats, found, random = parser.parse_args().repeats, run(STUDY, workers=1), np.random.default_rng(0)
    metrics, (trials,) = promised(found.manifest.protocol), Side(found, "run").groups.values()
    pairs = list(permutations(trials.values(), 2))

    def check(old: TrialResults, new: TrialResults, tolerances: dict[str, float]) -> tuple[CheckResult, bool]:
        """The check of two evals, and whether a class is named."""
        pair, limits = Pair((), {None: old}, {None: new}), Limits.parse(0.02, tolerances, {})
        return CheckResult(decide(pair.drops(metrics), limits)), bool(fallen_classes([pair], metrics, limits))

    print(f"| tolerances | passed | exit 4 | exit 1 | a class is named |\n{'|---' * 5}|")
    for name, tolerances in RECIPES.items():
        results, named = zip(*(check(*pair, tolerances) for pair in pairs), strict=True)
        outcomes = [
            (found.verdict == "passed", found.exit_code == 4, found.exit_code == 1) for found in results
        ]
        print(
            f"| {name} |",
            " | ".join(f"{share:.0%}" for share in (*np.mean(outcomes, 0), np.mean(named))),
            "|",
        )

    alarms, either, caught = [], [], []
    for _ in range(repeats):
        old, new = pairs[random.integers(len(pairs))]
        a, b, label = old.examples["linf"].margin, new.examples["linf"].margin, old.examples["linf"].label
        swapped = random.random(len(a)) < 0.5
        a, b = np.where(swapped, b, a), np.where(swapped, a, b)
        result, named = check(with_margins(old, a), with_margins(new, b), {})
        alarms.append(named)
        either.append(named or not result)
        rows = np.flatnonzero((label == random.choice(label)) & (b > EPS))
        b[rows[np.argsort(b[rows])][: round(0.22 * np.sum(label == label[rows[0]]))]] = EPS
        caught.append(check(with_margins(old, a), with_margins(new, b), {})[1])
    print(
        f"\nEqual models: a class is named in {np.mean(alarms):.1%}, and --per-class fails in {np.mean(either):.1%}."
    )
    print(f"One class 22 points lower: it is named in {np.mean(caught):.1%}.")


if __name__ == "__main__":
    main()
