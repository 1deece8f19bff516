"""How often the gate fails two equal models, and how often it finds a 5-point drop.

    python benchmarks/gate_power.py EVAL_DIR EVAL_DIR... [--examples 1000] [--repeats 2000] [--rare 0.5]

The folders are evals of different models on the same examples, at one eps and with `--margins`. Their
per-example results are the population from which each simulated check draws. docs/gate.md has the method
and the figures.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from robustbench_lm.gate import CheckResult, Metric
from robustbench_lm.gate.checking import checked_drops
from robustbench_lm.gate.decision import Pair, decide
from robustbench_lm.gate.metrics import Limits, promised
from robustbench_lm.gate.soundness import Side
from robustbench_lm.results.comparability import Differences, differences
from robustbench_lm.results.folder import read_run
from robustbench_lm.results.trials import ExampleResults, Seeds, TrialResults

DROP = 0.05
GROUP = ("data", "model", "none", 0.0, None, "method")


def judge(pair: Pair, metrics: list[Metric]) -> CheckResult:
    """The gate's own decision, less the reading of folders."""
    limits = Limits.parse(0.02, {}, {})
    return CheckResult(decide(checked_drops([pair], metrics, limits), limits))


def as_eval(margin: np.ndarray, label: np.ndarray, metrics: list[Metric]) -> Seeds:
    examples = ExampleResults(np.arange(len(margin)), label, np.where(margin > 0, label, -1), margin)
    trial = TrialResults(examples={str(metrics[1].norm): examples})
    return {None: trial.with_derived(metric.measure for metric in metrics)}


def shuffled(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A population [2, 2N] of two models with exactly equal figures, which disagree as `a` and `b` do."""
    return np.stack([np.concatenate([a, b]), np.concatenate([b, a])])


def shrunk(pair: np.ndarray, eps: float) -> np.ndarray:
    """The second model's margins scaled down until its robust accuracy is DROP lower."""
    weakest_kept = np.quantile(pair[1], (pair[1] <= eps).mean() + DROP)
    return np.stack([pair[0], pair[1] * eps / weakest_kept])


def picked_off(pair: np.ndarray, eps: float) -> np.ndarray:
    """The second model's weakest robust examples broken, and no other margin moved.

    It is the hardest case: the median gives no sign, so robust accuracy alone must show the drop.
    """
    weakest_kept = np.quantile(pair[1], (pair[1] <= eps).mean() + DROP)
    return np.stack([pair[0], np.where(pair[1] <= weakest_kept, np.minimum(pair[1], eps), pair[1])])


def exit_codes(one_check: Callable[[], CheckResult], repeats: int) -> str:
    """The shares of the checks that exit 1, and 4."""
    codes = np.array([one_check().exit_code for _ in range(repeats)])
    return f"{np.mean(codes == 1):.1%} + {np.mean(codes == 4):.1%}"


def by_example(metrics: list[Metric], pair: np.ndarray, rare: float, examples: int, repeats: int) -> str:
    """`rare` is the share of the smaller of two classes, which are drawn at random."""
    random, label = np.random.default_rng(0), (np.arange(examples) < rare * examples).astype(int)

    def one_check() -> CheckResult:
        old, new = (
            as_eval(side, label, metrics) for side in pair[:, random.integers(pair.shape[1], size=examples)]
        )
        return judge(Pair((), old, new, class_sizes=np.bincount(label)), metrics)

    return exit_codes(one_check, repeats)


def by_seed(robust: Metric, seeds: int, noise: float, drop: float, repeats: int) -> str:
    """Robust accuracy that varies normally from seed to seed. Unlike the rest, this is synthetic."""
    random = np.random.default_rng(0)

    def recipe(mean: float) -> Seeds:
        values = random.normal(mean, noise, seeds).clip(0, 1)
        return {
            seed: TrialResults({robust.measure: [{"value": v, "n": 1000}]}) for seed, v in enumerate(values)
        }

    return exit_codes(lambda: judge(Pair(GROUP, recipe(0.7), recipe(0.7 - drop)), [robust]), repeats)


def report(folders: list[str], examples: int, repeats: int, rare: float) -> Iterator[str]:
    runs = [read_run(folder) for folder in folders]
    manifest, metrics = runs[0].manifest, promised(runs[0].manifest.protocol, balanced=True)
    if (
        len(runs) < 2
        or len(metrics) != 5
        or any(differences(manifest, r.manifest) != Differences() for r in runs)
    ):
        raise SystemExit("give two or more evals of the same examples, at one eps and with --margins")
    norm, eps = str(metrics[1].norm), float(metrics[1].eps or 0)
    margins = {
        run.manifest.methods[0]: Side(run, "run").groups[()][None].examples[norm].margin for run in runs
    }

    yield "Each cell is the share of checks that exit 1 + the share that exit 4.\n"
    yield "| models | disagree | equal | 5 points, shrunk | 5 points, picked off |\n|---|--:|--:|--:|--:|"
    for a, b in combinations(margins, 2):
        pair = shuffled(margins[a], margins[b])
        disagree = ((pair[0] > eps) != (pair[1] > eps)).mean()
        cases = (pair, shrunk(pair, eps), picked_off(pair, eps))
        rates = [by_example(metrics, case, rare, examples, repeats) for case in cases]
        yield f"| {a}, {b} | {disagree:.1%} | {' | '.join(rates)} |"

    yield "\n| seeds | seed noise | equal | 5 points | 30 points |\n|--:|--:|--:|--:|--:|"
    for seeds in (3, 5):
        for noise in (0.01, 0.04):
            rates = [by_seed(metrics[1], seeds, noise, drop, 2 * repeats) for drop in (0, DROP, 0.3)]
            yield f"| {seeds} | {noise:.0%} | {' | '.join(rates)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=2000)
    parser.add_argument("--rare", type=float, default=0.5, help="the share of the smaller class")
    for line in report(**vars(parser.parse_args())):
        print(line, flush=True)
