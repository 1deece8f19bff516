"""What grows with the size of a folder, and with the number of classes.

python benchmarks/scale.py memory [--images 100]    peak memory on a folder, and on one ten times larger
python benchmarks/scale.py classes [--examples 32]  the cost with 1,000 classes against 11
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 224
MODEL = """
from torch import nn

def build():
    stem = nn.Conv2d(3, 4, 8, stride=8)
    return nn.Sequential(stem, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
"""
CONFIG = """
plugins: model.py
dataset: {path: images}
model: tiny
train: {epochs: 1, batch_size: 32, lr: 0.05}
methods: [cross-entropy]
seeds: 0
evaluate: {suite: fgsm, threats: {linf: 0.01}, margins: [], examples: 100, transfer: false}
"""
PLUG_IN = """
from robustbench_lm import register

@register.model("tiny")
def tiny():
    return lambda shape, classes: build()
"""
COMMANDS = {
    "eval": "eval model.py:build --data images --eps 0.01 --suite fast --device cpu",
    "run": "run config.yaml --workers 1 --device cpu",
}


def write_folder(folder: Path, count: int) -> None:
    """Dark and bright noise. The files repeat, which the reader cannot know."""
    for label in range(2):
        (folder / str(label)).mkdir(parents=True)
        noise = np.random.default_rng(label).integers(0, 128, (SIDE, SIDE, 3), dtype=np.uint8)
        content = io.BytesIO()
        Image.fromarray(noise + 127 * label).save(content, "JPEG")
        for number in range(count // 2):
            (folder / str(label) / f"{number}.jpg").write_bytes(content.getvalue())


def peak_megabytes(command: str, folder: Path) -> float:
    """The largest resident size of the command or any process that it waited for. Linux gives it in KiB."""
    words = [sys.executable, "-m", "robustbench_lm", *command.split()]
    process = subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"run-bench {command} failed")
    return usage.ru_maxrss * 1024 / 1e6


def memory(images: int) -> None:
    peaks: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            write_folder(folder / "images", count)
            (folder / "model.py").write_text(MODEL + PLUG_IN)
            (folder / "config.yaml").write_text(CONFIG)
            for name, command in COMMANDS.items():
                peaks[name].append(peak_megabytes(command, folder))
    print(f"{10 * images:,} images as float32 would take {10 * images * 3 * SIDE**2 * 4 / 1e6:,.0f} MB.\n")
    print(f"| command | {images:,} images | {10 * images:,} images | growth |\n|---|---|---|---|")
    for name, (small, large) in peaks.items():
        print(f"| `{name}` | {small:.0f} MB | {large:.0f} MB | {large / small - 1:+.1%} |")


def _work(classes: int, examples: int) -> dict[str, Callable[[], object]]:
    import torch

    from robustbench_lm import evaluate, measure_margins
    from robustbench_lm.losses.large_margin import large_margin
    from robustbench_lm.models import build_classifier
    from robustbench_lm.registry import component

    torch.manual_seed(0)
    model = build_classifier(
        component("model", "cnn-small").resolve({"width": 32}), (3, 32, 32), classes
    ).eval()
    x = torch.rand(examples, 3, 32, 32)
    y = model(x).argmax(1)
    # The median margin, so that with either head half of the examples survive and cost their full effort.
    eps = measure_margins(model, x, y, norm="linf").upper.median().item()

    def steps(top_k: int) -> None:
        loss = large_margin(top_k=top_k)
        for _ in range(10):
            loss(model, x, y, progress=1.0).mean().backward()

    return {
        "`standard` suite": partial(evaluate, model, x, y, eps=eps),
        "`textbook` suite": partial(evaluate, model, x[:8], y[:8], eps=eps, suite="textbook"),
        "L2 margins": partial(measure_margins, model, x, y),
        "large-margin loss, `top_k: 1`": partial(steps, 1),
        "large-margin loss, `top_k: 10`": partial(steps, 10),
    }


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def classes(examples: int) -> None:
    few, many = _work(11, examples), _work(1000, examples)
    print("| work | 11 classes | 1,000 classes | ratio |\n|---|---|---|---|")
    for name in few:
        small, large = np.min([[_cpu_seconds(work[name]) for work in (few, many)] for _ in range(3)], axis=0)
        print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["memory", "classes"])
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--examples", type=int, default=32)
    options = parser.parse_args()
    if options.what == "memory":
        memory(options.images)
    else:
        classes(options.examples)
