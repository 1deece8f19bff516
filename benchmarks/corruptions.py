"""The time of each corruption, as a ratio to a forward pass of `cnn-small` on the same images."""

import torch
from subjects import timed

from robustbench_lm.models import build_classifier
from robustbench_lm.registry import component
from robustbench_lm.threat_models import Space, build_threat

NAMES = component("threat", "corruptions").factory.members


def _seconds(work, *args) -> float:
    return min(timed(work, *args)[1] for _ in range(9))


@torch.no_grad()
def main() -> None:
    print("| images |", " | ".join(NAMES), "|")
    print("|---" * (len(NAMES) + 1) + "|")
    for shape, count in (((1, 28, 28), 256), ((3, 32, 32), 256), ((3, 224, 224), 13)):
        x = torch.nn.functional.interpolate(torch.rand(count, shape[0], 12, 12), shape[1:], mode="bilinear")
        forward = _seconds(build_classifier(component("model", "cnn-small").resolve({}), shape, 10).eval(), x)
        threats = (build_threat(component("threat", name).resolve({}), Space(shape)) for name in NAMES)
        ratios = (_seconds(threat.apply, x, torch.full((count,), 3)) / forward for threat in threats)
        print(f"| {shape} |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|")


if __name__ == "__main__":
    main()
