"""Small random nets that between them use every operation that the bounds cover."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.models import Classifier
from robustbench_lm.models.parts import Stem
from robustbench_lm.models.resnets import BasicBlock, PreActivationBlock

SHAPE = (2, 6, 6)


class Apply(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def headed(*layers: nn.Module, classes: int = 4) -> nn.Sequential:
    body = nn.Sequential(*layers, nn.Flatten()).eval()
    return nn.Sequential(*body, nn.Linear(body(torch.zeros(2, *SHAPE)).shape[1], classes))


def dense(activation: Callable[[], nn.Module] = nn.ReLU, depth: int = 2, classes: int = 4) -> nn.Sequential:
    hidden = [layer for i in range(depth) for layer in (nn.Linear(12 if i else 72, 12), activation())]
    return headed(nn.Flatten(), *hidden, classes=classes)


def _through_a_view(x: Tensor, conv: nn.Module) -> Tensor:
    z = conv(x)
    z[:, 1:].relu_()
    z[:, 0] -= 0.3
    flat = z.view(len(z), -1)
    z *= -2
    return flat


def _hooked() -> nn.Module:
    net = dense()
    net[1].register_forward_hook(lambda _module, _inputs, out: 0.1 - 3 * out)
    net[3].register_forward_pre_hook(lambda _module, inputs: (inputs[0].flip(1),))
    return net


class _Doubled(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return 2 * input.relu() - input


NETS: dict[str, Callable[[], nn.Module]] = {
    "linear": headed,
    "dense": lambda: dense(depth=3),
    "one logit": lambda: dense(classes=1),
    "sigmoid": lambda: nn.Sequential(dense(classes=1), nn.Sigmoid(), nn.Flatten(0)),
    "softmax": lambda: nn.Sequential(dense(), nn.Softmax(1)),
    "log of softmax": lambda: nn.Sequential(dense(), Apply(lambda z: z.softmax(-1).log())),
    "softplus": lambda: dense(lambda: nn.Softplus(beta=5), depth=1),
    "deep softplus": lambda: dense(lambda: nn.Softplus(beta=3)),
    "hooks": _hooked,
    "subclass": lambda: dense(_Doubled),
    "in place": lambda: headed(Apply(_through_a_view, nn.Conv2d(2, 3, 3))),
    "normalised": lambda: Classifier(Classifier(dense(), [0.1], [2.0]), [0.4, 0.6], [0.2, 0.3]),
    "convolutions": lambda: headed(
        *(Stem(2, 3), nn.ReLU(inplace=True), nn.Conv2d(3, 4, 2, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    ),
    "odd convolutions": lambda: headed(
        *(nn.Conv2d(2, 4, (2, 3), stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=2), nn.ReLU()),
        *(nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), nn.ReLU()),
        *(nn.ConstantPad2d(1, 0.5), nn.Conv2d(2, 2, 3, stride=2), nn.ReLU()),
    ),
    "conv1d": lambda: headed(
        nn.Flatten(2), nn.Conv1d(2, 3, 5, 3, 1), nn.BatchNorm1d(3), nn.ReLU(), nn.MaxPool1d(2)
    ),
    "max pool": lambda: headed(
        nn.Conv2d(2, 2, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool2d(3)
    ),
    "average pool": lambda: headed(
        *(nn.Conv2d(2, 3, 1), nn.ReLU(), nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
        *(nn.AdaptiveAvgPool2d((3, 2)), nn.Dropout()),
    ),
    "residual": lambda: headed(BasicBlock(2, 3, 2), PreActivationBlock(3, 3, 1), nn.AdaptiveAvgPool2d(1)).to(
        memory_format=torch.channels_last
    ),
    "branches": lambda: headed(
        Apply(
            lambda x, a, b: torch.cat([F.relu(a(x)), x, b(x).relu()], 1), nn.Conv2d(2, 1, 1), nn.Linear(6, 6)
        )
    ),
    "float64": lambda: dense().double(),
}


def build(name: str, seed: int = 0) -> nn.Module:
    """Weights are doubled so that the class changes within the box, and batch norm gets real statistics."""
    torch.manual_seed(seed)
    net = NETS[name]().eval().requires_grad_(False)
    for module in net.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean):
                values.normal_(0, 0.5)
            module.running_var.uniform_(0.5, 2)
        elif isinstance(module, nn.Linear | nn.Conv2d):
            module.weight.mul_(2)
    return net


def inputs(count: int, seed: int = 0) -> Tensor:
    """Many values lie on the faces of the box, as in MNIST."""
    return (1.6 * torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(seed)) - 0.3).clamp(0, 1)


def linear(weight: list[list[float]], bias: list[float] | None = None) -> nn.Linear:
    layer = nn.Linear(len(weight[0]), len(weight)).requires_grad_(False)
    layer.weight.copy_(torch.tensor(weight))
    layer.bias.copy_(torch.tensor(bias or [0.0] * len(weight)))
    return layer
