"""Soundness, tightness and cost of the certificates, on classifiers that others trained.

    python benchmarks/certify.py bounds [MODEL...] [--examples N]   certified error, by the bounds alone
    python benchmarks/certify.py radii [--examples N]               proved radii against attacks and known truth
    python benchmarks/certify.py exact [--examples N]               the bracket, with the exact step
    python benchmarks/certify.py skipping [--examples N]            the attacks' cost, with and without proofs

Times are CPU seconds of this process. It exits with 1 if a certificate contradicts a known answer.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import pandas as pd
import published
import torch
from torch import Tensor

from robustbench_lm import evaluate, measure_margins
from robustbench_lm.bounds import Effort, Prover, Region, trace
from robustbench_lm.threat import LINF

EPS = {"mnist_mlp_lpd": 0.1, "mnist_mlp_pgd": 0.03, "mnist_mlp_plain": 0.02, "mnist_cnn_wk17a": 0.1}


def timed(work: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*args, **options), time.process_time() - start


def first(name: str, count: int) -> tuple[Tensor, Tensor]:
    x, y = published.examples(name)
    return x[:count], y[:count]


def contradictions(name: str, certified: Tensor) -> int | None:
    """How many certified images are known to be breakable, or None if nothing is known."""
    path = published.folder() / "exact" / f"{name}_linf{EPS[name]}.csv"
    if not path.exists():
        return None
    broken = torch.tensor((pd.read_csv(path).sort_values("index")["status"] == "broken").to_numpy())
    return int((certified & broken[: len(certified)]).sum())


def bounds(names: list[str], count: int | None) -> bool:
    """No attack runs, so the bounds are tried on every breakable image too."""
    sound = True
    for name in names:
        x, y = first(name, count or 10_000)
        prover = Prover(trace(published.load(name), x[0]), x[0])
        region = Region(x.double(), torch.full((len(x),), EPS[name], dtype=torch.float64), LINF, (0.0, 1.0))
        margins, seconds = timed(prover.margins, region, y, Effort.ALL_SLOPES)
        certified = margins.amin(1) > 0
        wrong = contradictions(name, certified)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{name} at {EPS[name]}: certified error {1 - certified.double().mean():.2%} of {len(x)}, "
            f"{seconds:.0f} s, peak {peak:.1f} GB, known breakable yet certified: {wrong}"
        )
        sound &= not wrong
    return sound


def radii(names: list[str], count: int | None) -> bool:
    for name in names:
        for norm in ("linf", "l2"):
            x, y = first(name, count or 100)
            found, seconds = timed(measure_margins, published.load(name), x, y, norm=norm, certify=True)
            medians = ", ".join(
                f"{s} {getattr(found, s).median():.4f}" for s in ("lower", "estimate", "upper")
            )
            print(f"{name} {norm}: median {medians}; {seconds:.0f} s for {len(x)}, attacks included")
    truth = pd.read_csv(published.folder() / "exact" / "mnist_cnn_wk17a_min_linf.csv")
    x, y = (values[truth["index"].tolist()] for values in published.examples("mnist_cnn_wk17a"))
    lower = measure_margins(published.load("mnist_cnn_wk17a"), x, y, norm="linf", certify=True).lower
    shares = lower.numpy() / truth["upper"].to_numpy()
    print(
        f"mnist_cnn_wk17a: {len(x)} radii are {shares.min():.2%} to {shares.max():.2%} of the published minimum"
    )
    return bool(shares.max() <= 1)


def exact(names: list[str], count: int | None) -> bool:
    sound = True
    for name in names:
        x, y = first(name, count or 200)
        model = published.load(name)
        found, seconds = timed(evaluate, model, x, y, eps=EPS[name], certify=True, exact_seconds=60)
        assert found.certified is not None
        wrong = contradictions(name, found.certified[0])
        print(
            f"{name} at {EPS[name]}: {int(found.certified.sum())} certified and {int(found.robust.sum())} "
            f"unbroken of {len(x)}, {seconds:.0f} s, known breakable yet certified: {wrong}"
        )
        sound &= not wrong
    return sound


def skipping(names: list[str], count: int | None) -> bool:
    for name in names:
        x, y = first(name, count or 1000)
        for certify in (False, True):
            found, seconds = timed(evaluate, published.load(name), x, y, eps=EPS[name], certify=certify)
            print(
                f"{name} certify={certify}: {int(found.robust.sum())} unbroken of {len(x)}, "
                f"{found.forward_passes:,} forward and {found.backward_passes:,} backward passes, {seconds:.1f} s"
            )
    return True


if __name__ == "__main__":
    studies = {"bounds": bounds, "radii": radii, "exact": exact, "skipping": skipping}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(EPS)}")
    parser.add_argument("--examples", type=int, metavar="N", help="the first N test images")
    asked = parser.parse_args()
    if unknown := set(asked.models) - set(EPS):
        parser.error(f"unknown model {min(unknown)}")
    default = list(EPS)[: 1 if asked.study == "exact" else None]
    sys.exit(0 if studies[asked.study](asked.models or default, asked.examples) else 1)
