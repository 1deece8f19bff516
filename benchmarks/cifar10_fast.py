"""The recipe of the preset `cifar10-fast`, on one CPU thread.

python benchmarks/cifar10_fast.py loop        our training loop against a bare torch loop on the same net
python benchmarks/cifar10_fast.py losses      every built-in loss, for half an epoch
python benchmarks/cifar10_fast.py batch-norm  how far batch norm moves the large-margin loss's denominators
python benchmarks/cifar10_fast.py robust      box-margin and n-fgsm at Linf 2/255 and 8/255
"""

import statistics
import sys
import time
from functools import partial

import published
import torch
import torch.nn.functional as F

from robustbench_lm import evaluate, registry
from robustbench_lm.config import load_config
from robustbench_lm.evaluation.measures import accuracy
from robustbench_lm.losses import boundary_distances
from robustbench_lm.models import build_classifier
from robustbench_lm.seeds import seeded
from robustbench_lm.training import Trainer
from robustbench_lm.training.muon import Muon, hidden_matrices

CONFIG = load_config("cifar10-fast").config
DATA = published.dataset("cifar10")
EPOCH = len(DATA.train) // CONFIG.train.batch_size
#: The defaults of these suit MNIST.
CIFAR_SETTINGS = {name: {"eps": 2 / 255} for name in ("adversarial", "trades", "n-fgsm", "box-margin")}
CIFAR_SETTINGS |= {"mma": {"d_max": 4 / 255}, "cross-lipschitz": {"projections": 2}}


def make_trainer(loss: str, seed: int = 0, **settings) -> Trainer:
    (model,) = CONFIG.model
    with seeded(seed, "initialisation"):
        spec = registry.component("model", model.name).resolve(model.settings)
        net = build_classifier(spec, DATA.train.input_shape, 10)
        net.fit_normalisation(DATA.train.inputs(slice(2000)))
        built = registry.component("loss", loss).resolve(settings).build()
        return Trainer(net.to(memory_format=torch.channels_last), built, DATA.train, CONFIG.train, seed)


def train(trainer: Trainer, steps: int) -> tuple[torch.nn.Module, float]:
    """The trained model, and the processor seconds that it took."""
    trainer.optimizer.zero_grad()  # torch's late imports
    started = time.process_time()
    return trainer.run(steps, accuracy=lambda model: 0.0).model.eval(), time.process_time() - started


def loop() -> None:
    """The bare loop has its images as standardised floats already, and does not augment them."""
    trainer, model, recipe = make_trainer("cross-entropy"), make_trainer("cross-entropy").model, CONFIG.train
    net, x = model.net, model.standardised(DATA.train.inputs()).to(memory_format=torch.channels_last)
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = Muon(
        weights,
        hidden_matrices(net),
        lr=recipe.lr,
        momentum=recipe.momentum,
        weight_decay=recipe.weight_decay,
    )

    def bare(steps: int) -> float:
        started = time.process_time()
        for rows in torch.randperm(len(x)).split(recipe.batch_size)[:steps]:
            optimizer.zero_grad()
            F.cross_entropy(net(x[rows]), DATA.train.y[rows]).backward()
            optimizer.step()
        return time.process_time() - started

    # The loops take turns, so that a busy moment slows them alike. The first round warms up.
    ratios = [train(trainer, 20)[1] / bare(20) for _ in range(8)][1:]
    print(f"ours / bare: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def losses() -> None:
    test = DATA.test.take(DATA.test.sample(1000))
    for name in registry.components("loss"):
        model, seconds = train(make_trainer(name, **CIFAR_SETTINGS.get(name, {})), EPOCH // 2)
        print(f"{name:18}{accuracy(model, test, 250):7.1%}{seconds:6.0f} s", flush=True)


def batch_norm() -> None:
    model = train(make_trainer("cross-entropy"), EPOCH)[0].train()
    batch = slice(CONFIG.train.batch_size)
    x, y = DATA.train.inputs(batch).requires_grad_(), DATA.train.y[batch]
    logits = model(x)
    for name, scores in {"logits": logits, "probabilities": logits.softmax(1)}.items():
        distances = partial(boundary_distances, scores, [x], y)
        ratio = distances(batch_norm="per-example") / distances(batch_norm="mixed")
        low, median, high = ratio.flatten().quantile(torch.tensor([0.05, 0.5, 0.95])).tolist()
        print(f"{name}: mixed / per-example denominator {median:.2f}, and {low:.2f} to {high:.2f} for 90%")


def robust() -> None:
    """The epochs give the two losses about the same time."""
    test = DATA.test.take(DATA.test.sample(500))
    for eps in (2, 8):
        for name, epochs in {"box-margin": 5, "n-fgsm": 8}.items():
            model, seconds = train(make_trainer(name, eps=eps / 255), epochs * EPOCH)
            found = evaluate(model, test.x, test.y, eps=eps / 255)
            figures = f"clean {accuracy(model, DATA.test, 250):.1%}, robust {found.robust_accuracy[0]:.1%}"
            print(f"{name} at {eps}/255: {figures}, {seconds:.0f} s", *found.warnings, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    {"loop": loop, "losses": losses, "batch-norm": batch_norm, "robust": robust}[sys.argv[1]]()
