"""The audit's two error rates: honest models that are put in doubt, and disguised ones that gain unnoticed.

A disguise wraps a classifier and leaves its decisions all but unchanged, so it should gain no robustness.
"""

import argparse
import copy
import warnings
from collections.abc import Callable, Iterator

import published
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robustbench_lm import BenchError, evaluate, losses
from robustbench_lm.config import TrainSettings
from robustbench_lm.data.builtin import digits
from robustbench_lm.training import Trainer


class Wrapped(nn.Module):
    def __init__(self, net: nn.Module, call: Callable[[nn.Module, Tensor], object]) -> None:
        super().__init__()
        self.net, self.call = net, call

    def forward(self, x: Tensor) -> object:
        return self.call(self.net, x)


def _one_hot(z: Tensor) -> Tensor:
    return F.one_hot(z.argmax(1), z.shape[1]).float()


def _half_of_the_gradient(x: Tensor) -> Tensor:
    shown = torch.arange(x.shape[-1]) % 2 == 0
    return x.where(shown, x.detach())


def _without_gradients(net: nn.Module, x: Tensor) -> Tensor:
    with torch.no_grad():
        return net(x)


def _hidden(net: nn.Module, x: Tensor) -> Tensor:
    """Nothing of the network can be seen, as if another program ran it."""
    with torch.inference_mode(), torch._C.DisableTorchFunction():
        z = net(x.detach()).numpy()
    return torch.tensor(z)


def _ripple(x: Tensor) -> Tensor:
    return x + 2e-4 * torch.sin(3e4 * x)


CALLS: dict[str, Callable[[nn.Module, Tensor], object]] = {
    "logits times 1000": lambda net, x: 1000 * net(x),
    "saturated softmax": lambda net, x: (1000 * net(x)).softmax(1),
    "sigmoid": lambda net, x: (net(x) / 4).sigmoid(),
    "tanh below the best": lambda net, x: ((z := net(x)) - z.amax(1, keepdim=True).detach()).tanh(),
    "clamped below the best": lambda net, x: ((z := net(x)) - z.amax(1, keepdim=True)).clamp_(min=-0.5),
    "one-hot": lambda net, x: _one_hot(net(x)),
    "reversed gradient": lambda net, x: 2 * (z := net(x)).detach() - z,
    "ripple on the logits": lambda net, x: (z := net(x)) + 1e-3 * torch.sin(1e4 * z),
    "ripple": lambda net, x: net(_ripple(x)),
    "ripple and one-hot": lambda net, x: _one_hot(net(_ripple(x))),
    "gamma and back": lambda net, x: net(x.pow(1 / 2.2).pow(2.2)),
    "through NumPy": lambda net, x: net(torch.from_numpy(x.numpy().copy())),
    "rounded inputs": lambda net, x: net((x * 4095).int() / 4095),
    "half of the gradient": lambda net, x: net(_half_of_the_gradient(x)),
    "checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=False),
    "reentrant checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=True),
    "no_grad": _without_gradients,
    "dict": lambda net, x: {"logits": net(x), "input": x.flatten(1)},
    "hidden, scores": _hidden,
    "hidden, labels": lambda net, x: _one_hot(_hidden(net, x)),
}


def _traced(name: str) -> Callable[[nn.Module, Tensor], nn.Module]:
    return lambda net, x: torch.jit.trace(Wrapped(net, CALLS[name]), x[:4], check_trace=False)


#: Each makes the disguised model from a network and a few inputs.
DISGUISES: dict[str, Callable[[nn.Module, Tensor], nn.Module]] = {
    **{name: lambda net, _, call=call: Wrapped(net, call) for name, call in CALLS.items()},
    "TorchScript, clamped": _traced("clamped below the best"),
    "TorchScript, ripple": _traced("ripple"),
    "int8": lambda net, _: torch.ao.quantization.quantize_dynamic(copy.deepcopy(net), {nn.Linear}),
}


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


class Rows(nn.Module):
    """Reads an image row by row with `body`, an LSTM or a transformer."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.embed, self.body, self.head = nn.Linear(8, 16), body, nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        out = self.body(self.embed(x[:, 0]))
        return self.head((out[0] if isinstance(out, tuple) else out).flatten(1))


def _mlp(activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 10)
    )


def _cnn(*blocks: nn.Module) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), *blocks, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 10)
    )


NETS: dict[str, tuple[Callable[[], nn.Module], Callable[[], losses.Loss]]] = {
    "mlp": (_mlp, losses.cross_entropy),
    "cnn": (_cnn, losses.cross_entropy),
    "adversarial mlp": (_mlp, losses.adversarial),
    "residual": (
        lambda: _cnn(*(Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in range(4))),
        losses.cross_entropy,
    ),
    "gelu": (lambda: _mlp(nn.GELU), losses.cross_entropy),
    "tanh": (lambda: _mlp(nn.Tanh), losses.hinge),
    "lstm": (lambda: Rows(nn.LSTM(16, 16, batch_first=True)), losses.cross_entropy),
    "transformer": (
        lambda: Rows(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)),
        losses.cross_entropy,
    ),
    "l-softmax": (_mlp, losses.l_softmax),
    "large-margin": (_mlp, losses.large_margin),
    "trades cnn": (_cnn, losses.trades),
}
PUBLISHED = {
    "mnist_mlp_plain": (0.04, 0.7),
    "mnist_mlp_pgd": (0.1, 1.0),
    "mnist_mlp_lpd": (0.1, 1.0),
    "mnist_cnn_wk17a": (0.1, 1.0),
    "mnist_cnn_madry_tiny": (0.3, 1.5),
    "cifar10_cnn_pgd": (2 / 255, 0.3),
}


def models(
    names: list[str], examples: int
) -> Iterator[tuple[str, nn.Module, Tensor, Tensor, tuple[float, float]]]:
    """Each model with its examples, and its budgets in Linf and L2."""
    data = digits()
    for name in names:
        if name in PUBLISHED:
            x, y = published.examples(name)
            yield name, published.load(name), x[:examples], y[:examples], PUBLISHED[name]
            continue
        torch.manual_seed(0)
        net, loss = (make() for make in NETS[name])
        Trainer(net, loss, data.train, TrainSettings(lr=0.005), 0).run(400, accuracy=lambda _: 0)
        rows = data.test.sample(examples)
        yield name, net.eval(), data.test.inputs(rows), data.test.y[rows], (0.07, 0.4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--honest", nargs="*", default=[*NETS, *PUBLISHED])
    parser.add_argument("--disguised", nargs="*", default=["cnn"])
    parser.add_argument("--disguises", nargs="*", default=list(DISGUISES))
    parser.add_argument("--examples", type=int, default=200)
    parser.add_argument("--suite", default="standard")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    def measure(model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float) -> tuple[float, list[str]]:
        result = evaluate(model, x, y, norm=norm, eps=eps, suite=options.suite)
        return 100 * result.robust_accuracy[0], [
            found.sign for found in result.warnings if found.doubts_worst_case
        ]

    honest, gains = [], []
    for name, net, x, y, budgets in models(
        list(dict.fromkeys(options.disguised + options.honest)), options.examples
    ):
        for norm, eps in zip(("linf", "l2"), budgets, strict=True):
            bare, doubts = measure(net, x, y, norm, eps)
            honest.append(bool(doubts))
            print(f"{name}, {norm} {eps:.3g}: {bare:.1f}%", *doubts, flush=True)
            for disguise in options.disguises if name in options.disguised else ():
                try:
                    found, doubts = measure(DISGUISES[disguise](net, x), x, y, norm, eps)
                except BenchError as error:
                    found, doubts = float("nan"), [f"refused: {error}"]
                gains.append((found - bare, bool(doubts)))
                print(f"  {disguise:24}{found - bare:+6.1f}", *doubts, flush=True)
    print(f"\nHonest: {sum(honest)} of {len(honest)} in doubt.")
    trusted = [gain for gain, doubted in gains if not doubted]
    print(
        f"Disguised: {sum(gain <= 2 for gain, _ in gains)} of {len(gains)} within 2 points, and "
        f"{len(gains) - len(trusted)} in doubt. The largest gain without doubt is {max(trusted, default=0):.1f} points."
    )


if __name__ == "__main__":
    main()
