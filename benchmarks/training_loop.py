"""Our training loop against the usual one: torchvision's MNIST, transforms and a DataLoader.

    python benchmarks/training_loop.py [MODEL ...]

Both train the same net with Adam and cross-entropy, on the same images in batches of 64, on one CPU thread.
"""

import statistics
import struct
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from robustbench_lm.config import TrainSettings
from robustbench_lm.data.builtin import mnist_5k
from robustbench_lm.losses import cross_entropy
from robustbench_lm.models import build_classifier
from robustbench_lm.registry import component
from robustbench_lm.training import Trainer

BATCH, ROUNDS = 64, 7


def as_torchvision(data, folder: Path) -> datasets.MNIST:
    """The same images, in the files that torchvision reads."""
    raw = folder / "MNIST" / "raw"
    raw.mkdir(parents=True)
    pixels, labels = (data.inputs() * 255).round().byte().numpy(), data.y.byte().numpy()
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, len(data), 28, 28) + pixels.tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, len(data)) + labels.tobytes()
        )
    steps = [transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))]
    return datasets.MNIST(folder, transform=transforms.Compose(steps))


def compare(model: str, data, loader: DataLoader) -> None:
    spec = component("model", model).resolve({})
    net, classifier = (build_classifier(spec, data.input_shape, 10) for _ in range(2))
    net, optimizer = net.net, torch.optim.Adam(net.parameters(), 0.002)
    settings = TrainSettings(batch_size=BATCH)
    trainer = Trainer(classifier.to(memory_format=torch.channels_last), cross_entropy(), data, settings, 0)

    def usual():
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()

    def ours():
        trainer.run(len(loader), accuracy=lambda model: 0.0)

    rates = {usual: [], ours: []}
    for _ in range(1 + ROUNDS):  # the loops take turns, so that a busy moment slows them alike
        for epoch, found in rates.items():
            started = time.process_time()
            epoch()
            found.append(len(loader) * BATCH / (time.process_time() - started))
    theirs, mine = (found[1:] for found in rates.values())  # the first epoch warms up
    ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
    print(
        f"{model:20} DataLoader {statistics.median(theirs):7,.0f} images/s, ours {statistics.median(mine):7,.0f}: "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f} over {ROUNDS} epochs)"
    )


def main(models: list[str]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    data = mnist_5k().train
    with tempfile.TemporaryDirectory() as folder:
        loader = DataLoader(as_torchvision(data, Path(folder)), BATCH, shuffle=True, drop_last=True)
    for model in models:
        compare(model, data, loader)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cnn-small", "mlp"])
