"""Time and peak memory of an evaluation at ten times the examples. Each size runs in a fresh process."""

import resource
from concurrent.futures import ProcessPoolExecutor

import published
import torch
from subjects import timed

from robustbench_lm import evaluate


def measure(count: int) -> tuple[float, float, float]:
    """Seconds, peak megabytes of the process, and megabytes of the inputs."""
    model = published.load("mnist_mlp_pgd")
    x, y = (values[:1000] for values in published.examples("mnist_mlp_pgd"))
    x, y = torch.cat([x] * (count // 1000)), torch.cat([y] * (count // 1000))
    timed(evaluate, model, x[:4], y[:4], eps=0.03)
    _, seconds = timed(evaluate, model, x, y, eps=0.03)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, x.nbytes / 1e6


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for count in (2000, 20000):
            print(
                "{:,} examples: {:.1f} s, peak {:.0f} MB, inputs {:.0f} MB".format(
                    count, *pool.submit(measure, count).result()
                )
            )
