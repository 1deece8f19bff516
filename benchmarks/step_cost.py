"""The cost of a training step for each loss, as a ratio to cross-entropy's.

python benchmarks/step_cost.py [MODEL ...]
"""

import statistics
import sys
import time

import torch

from robustbench_lm import losses  # noqa: F401 (registers them)
from robustbench_lm.config import TrainSettings
from robustbench_lm.data.builtin import mnist_5k
from robustbench_lm.models import build_classifier
from robustbench_lm.registry import component
from robustbench_lm.training import Trainer

LOSSES = {
    "cross-entropy": {},
    "l-softmax": {"m": 4},
    "large-margin: top_k 1, constant, all layers": {},
    "large-margin: top_k 9": {"top_k": 9},
    "large-margin: exact, all layers": {"denominator": "exact"},
    "large-margin: exact, input only": {"denominator": "exact", "layers": "input"},
    "cross-lipschitz": {},
    "cross-lipschitz: 2 projections": {"projections": 2},
    "box-margin": {},
    "n-fgsm": {},
    "adversarial": {},
    "trades": {},
    "mma": {},
}
ROUNDS, STEPS = 15, 4


def main(models: list[str]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    data = mnist_5k().train
    for model in models:
        trainers, seconds = {}, {name: [] for name in LOSSES}
        for name, settings in LOSSES.items():
            net = build_classifier(component("model", model).resolve({}), data.input_shape, 10)
            loss = component("loss", name.partition(":")[0]).resolve(settings).build()
            trainers[name] = Trainer(
                net.to(memory_format=torch.channels_last), loss, data, TrainSettings(), 0
            )
        for _ in range(ROUNDS):  # the losses take turns, so that a busy moment slows them alike
            for name, trainer in trainers.items():
                batches = trainer.batches()
                trainer.step(next(batches), 0.5)
                started = time.process_time()
                for _ in range(STEPS):
                    trainer.step(next(batches), 0.5)
                seconds[name].append((time.process_time() - started) / STEPS)
        print(f"{model}, batch 64, one thread")
        for name, times in seconds.items():
            ratio = statistics.median(
                t / base for t, base in zip(times, seconds["cross-entropy"], strict=True)
            )
            print(f"  {name:46}{statistics.median(times) * 1e3:7.1f} ms {ratio:6.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or ["cnn-small"])
