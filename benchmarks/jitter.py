"""What jittered gradients add, on nets attacked beyond the Linf budget that they were trained for.

It reads the checkpoints that `run-bench mnist-robustness` writes, and takes APGD as the peer.
"""

import argparse
import tempfile
from pathlib import Path

import published
from ruamel.yaml import YAML

from robustbench_lm import evaluate, load_checkpoint, measure_margins
from robustbench_lm.config import read_yaml, shipped

METHODS = ("box-margin", "adversarial", "cross-entropy")
THREATS = {"linf": 0.2, "l2": 1.3}


def without_jitter(folder: Path) -> Path:
    """Write the suite `standard` without its jittered gradients."""
    fast, standard = (read_yaml(shipped("attacks")[name])["attacks"] for name in ("fast", "standard"))
    del fast["jittered-race"], fast["boundary-walk"]["jitter"], standard["longer-jitter"]
    YAML().dump({"attacks": fast | standard}, folder / "plain.yaml")
    return folder / "plain.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=Path("reports/mnist-robustness"))
    parser.add_argument("--examples", type=int, default=100)
    options = parser.parse_args()
    x, y = (part[: options.examples] for part in published.examples("mnist_mlp_plain"))
    print(
        "| model | threat | broken by APGD / without / with | median margin without / with |\n"
        + "|---" * 4
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        ours = without_jitter(Path(folder)), "standard"
        for method in METHODS:
            model = load_checkpoint(
                options.run / "checkpoints" / f"mnist_cnn-small_{method}_clean_n60000_seed4.safetensors"
            )
            for norm, eps in THREATS.items():
                broken = (
                    str(int((~evaluate(model, x, y, norm=norm, eps=eps, suite=suite).robust).sum()))
                    for suite in ("torchattacks:APGD", *ours)
                )
                margins = (measure_margins(model, x, y, norm=norm, suite=suite).upper for suite in ours)
                medians = " / ".join(f"{found.median():.3f}" for found in margins)
                print(f"| {method} | {norm} {eps} | {' / '.join(broken)} | {medians} |", flush=True)


if __name__ == "__main__":
    main()
