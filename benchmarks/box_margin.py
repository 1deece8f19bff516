"""box-margin against adversarial training and n-fgsm, on MNIST with a GELU `cnn-small` and one CPU thread.

python benchmarks/box_margin.py thorough        the three at their defaults, for the same steps
python benchmarks/box_margin.py rival [CASE...]  box-margin and n-fgsm for the same time, each tuned with four trainings
"""

import statistics
import sys
import time
from dataclasses import dataclass
from itertools import product

import published
import torch
from scipy.stats import t as student

from robustbench_lm import evaluate, registry
from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.models import build_classifier
from robustbench_lm.seeds import generator, seeded
from robustbench_lm.training import Trainer

MNIST = published.dataset("mnist")
ORDER = MNIST.train.sample(None)
VALIDATION, POOL = MNIST.train.take(ORDER[-400:]), ORDER[:-2000]
SEEDS = (1, 2, 3)  # seed 0 tunes
#: Each is tried with the threat's eps and with 1.4 times that.
NOISES = {"box-margin": (0, 2), "n-fgsm": (1, 2)}


@dataclass(frozen=True)
class Case:
    """An example counts as robust if it withstands all of the `threats`."""

    threats: dict[str, float]
    seconds: float = 15
    examples: int = len(POOL)
    wrong_labels: float = 0.0


CASES = {
    "linf": Case({"linf": 0.1}),
    "l2": Case({"l2": 2}),
    "three-norms": Case({"linf": 0.1, "l2": 1.5, "l1": 8}),
    "100-examples": Case({"linf": 0.1}, 6, examples=100),
    "1000-examples": Case({"linf": 0.1}, 10, examples=1000),
    "label-noise": Case({"linf": 0.1}, examples=2000, wrong_labels=0.4),
}


def training_data(case: Case, seed: int) -> Split:
    random = generator(seed, "data")
    data = MNIST.train.take(POOL[torch.randperm(len(POOL), generator=random)[: case.examples]])
    wrong = torch.arange(len(data)) < case.wrong_labels * len(data)
    return Split(data.x, (data.y + wrong * torch.randint(1, 10, data.y.shape, generator=random)) % 10)


def train(loss: str, settings: dict, data: Split, steps: int, seed: int) -> tuple[torch.nn.Module, float]:
    """The trained model, and the processor seconds that it took."""
    with seeded(seed, "initialisation"):
        spec = registry.component("model", "cnn-small").resolve({"activation": "gelu"})
        net = build_classifier(spec, data.input_shape, 10).to(memory_format=torch.channels_last)
    net.fit_normalisation(data.inputs(slice(2000)))
    built = registry.component("loss", loss).resolve(settings).build()
    trainer = Trainer(net, built, data, TrainSettings(lr=0.004), seed)
    trainer.optimizer.zero_grad()  # torch's late imports
    started = time.process_time()
    return trainer.run(steps, accuracy=lambda model: 0.0).model.eval(), time.process_time() - started


def robust_accuracy(model: torch.nn.Module, data: Split, threats: dict[str, float], suite: str) -> float:
    found = [
        evaluate(model, data.x, data.y, norm=norm, eps=eps, suite=suite) for norm, eps in threats.items()
    ]
    for warning in (warning for result in found for warning in result.warnings):
        print("  ", warning)
    return 100 * torch.stack([result.robust[0] for result in found]).all(0).double().mean().item()


def thorough() -> None:
    case, test = CASES["linf"], MNIST.test.take(MNIST.test.sample(2000))
    for loss, seeds in {"box-margin": SEEDS, "n-fgsm": SEEDS[:1], "adversarial": SEEDS[:1]}.items():
        for seed in seeds:
            model, seconds = train(loss, {}, training_data(case, seed), 1800, seed)
            robust = robust_accuracy(model, test, case.threats, "thorough")
            print(f"{loss}, seed {seed}: {robust:.1f}% robust, {seconds:.0f} s of training", flush=True)


def candidates(loss: str, case: Case) -> list[dict]:
    (norm, eps), *others = case.threats.items()
    return [
        {"norm": norm, "eps": eps * scale, "other_norms": {n: e * scale for n, e in others}, "noise": noise}
        for scale, noise in product((1, 1.4), NOISES[loss])
    ]


def tuned(loss: str, case: Case) -> list[float]:
    """Choose the settings on the validation images, and give each seed's robust accuracy on the test images."""
    data, tried = training_data(case, 0), candidates(loss, case)
    # The fastest of three short trainings sets the steps for tuning, and the chosen candidate's time the final ones.
    steps = round(50 * case.seconds / min(train(loss, tried[-1], data, 50, 0)[1] for _ in range(3)))
    models, seconds = zip(*(train(loss, settings, data, steps, 0) for settings in tried), strict=True)
    scores = [robust_accuracy(model, VALIDATION, case.threats, "fast") for model in models]
    chosen, test = scores.index(max(scores)), MNIST.test.take(MNIST.test.sample(500))
    best, steps = tried[chosen], round(steps * case.seconds / seconds[chosen])
    models, seconds = zip(*(train(loss, best, training_data(case, s), steps, s) for s in SEEDS), strict=True)
    found = [robust_accuracy(model, test, case.threats, "standard") for model in models]
    print(
        f"  {loss}: {statistics.fmean(found):.1f}%, {steps} steps in {statistics.fmean(seconds):.1f} s, {best}"
    )
    return found


def rival(*names: str) -> None:
    for name in names or CASES:
        print(name)
        ours, theirs = (tuned(loss, CASES[name]) for loss in NOISES)
        gains = [a - b for a, b in zip(ours, theirs, strict=True)]
        reach = student.ppf(0.975, len(gains) - 1) * statistics.stdev(gains) / len(gains) ** 0.5
        print(f"  box-margin gains {statistics.fmean(gains):+.1f} ± {reach:.1f} points", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    {"thorough": thorough, "rival": rival}[sys.argv[1]](*sys.argv[2:])
