"""On one GPU: training images per second for each loss, and `standard` against the `autoattack` suite.

    python benchmarks/gpu.py [--rehearse]

It needs no network and no data. `--rehearse` runs a toy version on the CPU, which only shows that the script works.
"""

import argparse
import importlib.util
import time
from dataclasses import dataclass

import torch

from robustbench_lm import InputError, evaluate, registry
from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split, load_dataset
from robustbench_lm.engines import find_devices
from robustbench_lm.engines.devices import device_name
from robustbench_lm.models import build_classifier
from robustbench_lm.seeds import seeded
from robustbench_lm.training import Trainer


@dataclass(frozen=True)
class Size:
    device: str
    trained: str  # the model whose training is timed, on random images
    side: int
    batch: int
    seconds: float  # for each loss and precision, so that a slow GPU takes no longer
    dataset: str
    steps: int
    examples: int
    eps: float


FULL = Size("cuda:0", "resnet18", 32, 128, 0.75, "mnist-5k", 500, 1000, 0.1)
TOY = Size("cpu", "cnn-small", 8, 8, 0.02, "digits", 100, 4, 0.5)


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def make_trainer(model: str, loss: str, data: Split, device: torch.device, **settings) -> Trainer:
    with seeded(0, "initialisation"):
        net = build_classifier(registry.component("model", model).resolve({}), data.input_shape, 10)
    net.fit_normalisation(data.inputs(slice(1000)))
    built = registry.component("loss", loss).resolve({}).build()
    net.to(device, memory_format=torch.channels_last)
    return Trainer(net, built, data.to(device), TrainSettings(**settings), seed=0)


def images_per_second(trainer: Trainer, seconds: float) -> float:
    batches, steps = trainer.staged(trainer.batches(), 10**9), 0
    with trainer.training_mode():
        for _ in range(3):  # cuDNN chooses its kernels
            trainer.step(next(batches), 0.5)
        started = clock(trainer.device)
        while time.perf_counter() - started < seconds:
            trainer.step(next(batches), 0.5)
            steps += 1
    return steps * trainer.batch_size / (clock(trainer.device) - started)


def training(size: Size, device: torch.device) -> None:
    pixels = torch.randint(256, (64 * size.batch, 3, size.side, size.side), dtype=torch.uint8)
    data = Split(pixels, torch.arange(len(pixels)) % 10)
    print(
        f"\nTraining {size.trained} on {size.side} x {size.side} images, batch {size.batch}, in images per second\n"
    )
    print("| loss | precision: auto | float32 | gain |\n|---|--:|--:|--:|")
    for loss in (name for name, found in registry.components("loss").items() if found.built_in):
        settings = {"batch_size": size.batch, "lr": 1e-4, "augment": {"shift": 4, "flip": True}}
        auto, plain = (
            images_per_second(
                make_trainer(size.trained, loss, data, device, precision=p, **settings), size.seconds
            )
            for p in ("auto", "float32")
        )
        print(f"| {loss} | {auto:,.0f} | {plain:,.0f} | {auto / plain:.2f}x |", flush=True)


def attacks(size: Size, device: torch.device) -> None:
    dataset = load_dataset(registry.component("dataset", size.dataset).resolve({}))
    test = dataset.test.take(dataset.test.sample(size.examples))
    suites = ["standard", *(["autoattack"] if importlib.util.find_spec("torchattacks") else [])]
    print(
        f"\nAttacking an n-fgsm cnn-small on {len(test)} examples of {size.dataset}, in one batch, linf {size.eps:g}\n"
    )
    print("| suite | robust accuracy | seconds | examples valid on a CPU |")
    print("|---|--:|--:|--:|")
    trainer = make_trainer("cnn-small", "n-fgsm", dataset.train, device)
    trainer.run(size.steps, accuracy=lambda model: 0.0)
    model, options = trainer.model.eval(), {"eps": size.eps, "batch_size": 4096}
    evaluate(model, test.x, test.y, suite="fgsm", **options)  # loads the kernels
    for suite in suites:
        started = clock(device)
        found = evaluate(model, test.x, test.y, suite=suite, **options)
        seconds, broken = clock(device) - started, found.correct & ~found.robust[0]
        held = (model.cpu()(found.adversarial).argmax(1) != test.y)[broken]
        model.to(device)
        figures = f"{found.robust_accuracy[0]:.1%} | {seconds:.1f} | {int(held.sum())} of {len(held)}"
        print(f"| {suite} | {figures} |", flush=True)
    if len(suites) == 1:
        print("\nThe autoattack suite was left out: it needs the torchattacks extra.")


def main(size: Size) -> None:
    try:
        (device,) = find_devices(size.device)
    except InputError:
        raise SystemExit("There is no GPU here. --rehearse tries the script on the CPU.") from None
    torch.set_num_threads(1)
    started = time.perf_counter()
    print(f"{device_name(device)}, torch {torch.__version__}")
    training(size, device)
    attacks(size, device)
    print(f"\n{time.perf_counter() - started:.0f} s in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rehearse", action="store_true")
    main(TOY if parser.parse_args().rehearse else FULL)
