"""The cost of a small sample: six photographs through timm's ResNet-18 at Linf 4/255.

The pictures are scikit-image's, labelled with the model's own predictions. The weights are downloaded.
"""

import argparse
from pathlib import Path
from statistics import median

import skimage.data
import timm
import torch
from PIL import Image
from subjects import timed
from torch import Tensor, nn
from torchvision import transforms

from robustbench_lm import evaluate
from robustbench_lm.models import Classifier
from robustbench_lm.threat import parse_number

PICTURES = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "ihc.png")
HERE = Path(__file__).parent
SUITES = {
    "PGD-20": HERE / "pgd-20.yaml",
    "APGD-CE": HERE / "apgd.yaml",
    "`fast`": "fast",
    "`standard`": "standard",
}


def photographs() -> Tensor:
    prepare = transforms.Compose([transforms.Resize(236), transforms.CenterCrop(224), transforms.ToTensor()])
    folder = Path(skimage.data.__file__).parent
    return torch.stack([prepare(Image.open(folder / name).convert("RGB")) for name in PICTURES])


def one_pass(model: nn.Module, x: Tensor) -> None:
    points = x.clone().requires_grad_()
    torch.autograd.grad(model(points).sum(), points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", type=parse_number, default=4 / 255)
    eps = parser.parse_args().eps
    net = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model = (
        Classifier(net, net.pretrained_cfg["mean"], net.pretrained_cfg["std"]).eval().requires_grad_(False)
    )
    x = photographs()
    y = model(x).argmax(1)
    for suite in SUITES.values():  # imports and first calls are not timed
        evaluate(model, x[:1, :, :32, :32], y[:1], eps=eps, suite=suite)
    unit = median(timed(one_pass, model, x)[1] for _ in range(5))
    print(
        f"A forward and backward pass takes {1000 * unit / len(x):.0f} ms an image. Passes are per image.\n"
    )
    print("| attack | broken | seconds | time in passes | forward passes | backward passes |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, suite in SUITES.items():
        result, seconds = timed(evaluate, model, x, y, eps=eps, suite=suite)
        passes = f"{result.forward_passes / len(x):.0f} | {result.backward_passes / len(x):.0f}"
        print(
            f"| {name} | {int((~result.robust).sum())} | {seconds:.1f} | {seconds / unit:.0f} | {passes} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
