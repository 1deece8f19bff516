"""The share of an adversarial training's time that its robust accuracy curves take, and how close they are.

python benchmarks/robust_curves.py
"""

import time
from unittest.mock import patch

import torch

from robustbench_lm import evaluate
from robustbench_lm.config import load_config
from robustbench_lm.data import training_set
from robustbench_lm.study import curves
from robustbench_lm.study.plan import make_plan
from robustbench_lm.study.train import make_trainer

#: Each loss with its epochs on mnist-5k, at Linf 0.2.
CASES = {"adversarial": 10, "n-fgsm": 20}
EPS = 0.2


def measure(loss: str, epochs: int) -> str:
    config = {"dataset": "mnist-5k", "methods": loss, "train": {"epochs": epochs}, "validation": {}}
    (group,) = make_plan(load_config(config | {"evaluate": {"threats": {"linf": EPS}}})).groups
    training, spent, attack = group.trainings[0], [], curves.robust_accuracy
    given = training_set(training.data.load().train, 10, training.regime, training.selection.split, 0)
    robust, trainer = (
        curves.RobustCurves.of(training),
        make_trainer(training, given.train, torch.device("cpu")),
    )

    def timed(*arguments):
        started = time.process_time()
        found = attack(*arguments)
        spent.append(time.process_time() - started)
        return found

    _ = trainer.optimizer  # which imports much of torch
    with patch.object(curves, "robust_accuracy", timed):
        started = time.process_time()
        trained = trainer.run(training.steps, accuracy=lambda _: 0, attack=robust.scorer(given, 256))
        steps = time.process_time() - started - sum(spent)
    sample = given.validation.take(given.validation.sample(robust.examples))
    full = evaluate(trained.model, sample.inputs(), sample.y, eps=EPS).robust_accuracy[0]
    return (
        f"{loss}: {sum(spent) / steps:.1%} of {steps:.1f} CPU seconds, for {len(robust.steps)} rows of {len(sample)} "
        f"examples. The last says {trained.history[-1]['robust_accuracy']:.1%}; the standard suite leaves {full:.1%}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in CASES.items():
        print(measure(*case), flush=True)
