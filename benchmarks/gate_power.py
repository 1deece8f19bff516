"""How often the gate raises a false alarm, and how often it finds a 5-point drop.

    python benchmarks/gate_power.py EVAL_DIR EVAL_DIR... [--examples 1000] [--repeats 2000]

The folders are evals of different models on the same examples, at one eps and with `--margins`. Their
per-example results are the population from which each simulated check draws. docs/gate.md has the method
and the figures.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from robustbench_lm import stats
from robustbench_lm.gate import CheckResult, Metric
from robustbench_lm.gate.decision import decide
from robustbench_lm.gate.metrics import Limits, promised
from robustbench_lm.gate.pairing import measure
from robustbench_lm.gate.trials import ExampleResults, Key, TrialResults, finished_trials, outcomes
from robustbench_lm.results.comparability import Differences, differences
from robustbench_lm.results.folder import read_run
from robustbench_lm.results.schema import Manifest

DROP = 0.05
GROUP = ("data", "model", "none", 0.0, None, "method")


def judge(
    manifest: Manifest, old: dict[Key, TrialResults], new: dict[Key, TrialResults], tolerance: float
) -> CheckResult:
    """The gate's own measurement and decision, less the reading of folders."""
    other, metrics = manifest.model_copy(update={"config": {}}), promised(manifest.protocol)
    return CheckResult(decide(measure(manifest, old, other, new, metrics), Limits.parse(tolerance, {}, {})))


def as_eval(margin: np.ndarray, figures: list[Metric]) -> dict[Key, TrialResults]:
    examples = ExampleResults(
        np.arange(len(margin)), np.ones(len(margin)), (margin > 0).astype(float), margin
    )
    each = {figure: outcomes(examples, figure) for figure in figures}
    values = {f: stats.quantile(found, 0.5) if f.is_margin else found.mean() for f, found in each.items()}
    rows = {figure: [{"value": value, "n": len(margin)}] for figure, value in values.items()}
    return {((), None): TrialResults(rows, {str(figures[-1].norm): examples})}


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


def alarm_rate(one_check: Callable[[], CheckResult], repeats: int) -> str:
    return f"{np.mean([one_check().verdict == 'regression' for _ in range(repeats)]):.1%}"


def by_example(manifest: Manifest, pair: np.ndarray, examples: int, repeats: int, tolerance: float) -> str:
    random, figures = np.random.default_rng(0), promised(manifest.protocol)

    def one_check() -> CheckResult:
        old, new = pair[:, random.integers(pair.shape[1], size=examples)]
        return judge(manifest, as_eval(old, figures), as_eval(new, figures), tolerance)

    return alarm_rate(one_check, repeats)


def by_seed(manifest: Manifest, seeds: int, noise: float, drop: float, repeats: int) -> str:
    """Robust accuracy that varies normally from seed to seed. Unlike the rest, this is synthetic."""
    random, robust = np.random.default_rng(0), promised(manifest.protocol)[1]

    def recipe(mean: float) -> dict[Key, TrialResults]:
        values = random.normal(mean, noise, seeds).clip(0, 1)
        return {
            (GROUP, seed): TrialResults({robust: [{"value": v, "n": 1000}]}) for seed, v in enumerate(values)
        }

    return alarm_rate(lambda: judge(manifest, recipe(0.7), recipe(0.7 - drop), 0.02), repeats)


def report(folders: list[str], examples: int, repeats: int) -> Iterator[str]:
    runs = [read_run(folder) for folder in folders]
    manifest, figures = runs[0].manifest, promised(runs[0].manifest.protocol)
    if (
        len(runs) < 2
        or len(figures) != 3
        or any(differences(manifest, run.manifest) != Differences() for run in runs)
    ):
        raise SystemExit("give two or more evals of the same examples, at one eps and with --margins")
    norm, eps = str(figures[1].norm), float(figures[1].eps or 0)
    margins = {run.manifest.methods[0]: finished_trials(run)[(), None].examples[norm].margin for run in runs}

    yield "| models | disagree | false alarms | at tolerance 0 | found, shrunk | found, picked off |"
    yield "|---|--:|--:|--:|--:|--:|"
    for a, b in combinations(margins, 2):
        pair = shuffled(margins[a], margins[b])
        disagree = ((pair[0] > eps) != (pair[1] > eps)).mean()
        cases = [(pair, 0.02), (pair, 0.0), (shrunk(pair, eps), 0.02), (picked_off(pair, eps), 0.02)]
        rates = [by_example(manifest, case, examples, repeats, tolerance) for case, tolerance in cases]
        yield f"| {a}, {b} | {disagree:.1%} | {' | '.join(rates)} |"

    yield "\n| seeds | seed noise | false alarms | 5-point drop found | 30-point drop found |"
    yield "|--:|--:|--:|--:|--:|"
    for seeds in (1, 3, 5):
        for noise in (0.01, 0.04):
            rates = [by_seed(manifest, seeds, noise, drop, 2 * repeats) for drop in (0, DROP, 0.3)]
            yield f"| {seeds} | {noise:.0%} | {' | '.join(rates)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=2000)
    for line in report(**vars(parser.parse_args())):
        print(line, flush=True)
