"""A faster copy of a model, for attacks. They only propose, and the referee stays on the model itself."""

import math

import torch
from torch import Tensor

from robustbench_lm.attacks.fusion import fuse
from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.attacks.gradient_estimators import GradientEstimator
from robustbench_lm.attacks.target import Target, as_logits, attempt, input_gradient
from robustbench_lm.attacks.tracing import Trace
from robustbench_lm.models.backends import has_bfloat16
from robustbench_lm.models.probe import scores_of
from robustbench_lm.threat import L2, Threat

#: For each type, the most that a copy's logits may differ as a share of their range, and its gradients in direction.
_AGREEMENT = {torch.float32: (1e-4, 0.05), torch.bfloat16: (0.05, 0.3)}
#: Below so many multiplications for an example, conversions cost what bfloat16 saves.
_WORTH_BFLOAT16 = 2**20
#: On a CPU, a call's largest layer has about this many values, so that it stays in the cache; or as many as
#: the weights, which each call reads once.
_CACHED_VALUES, _FEWEST_ROWS = 2**18, 8


class FastCopy(GradientEstimator):
    """Computes the logits of `inner` by its fused graph, in `dtype`."""

    def __init__(self, inner: Target, x: Tensor, dtype: torch.dtype) -> None:
        super().__init__(inner)
        trace = Trace(lambda given: scores_of(inner.model(given.clone()), len(given)), x)
        self.products = fuse(trace, dtype, squashed=inner.squashed)
        graph = trace.module()
        self.run, self.scripted, self.rows_per_call = graph.forward, False, self.batch_size
        if x.is_cpu and not inner.width:
            sizes = (node.meta["shape"].numel() for node in graph.graph.nodes if "shape" in node.meta)
            weights = sum(constant.numel() for constant in graph.buffers())
            fitting = max(_CACHED_VALUES, weights) * trace.input.meta["shape"][0] // max(sizes)
            self.rows_per_call = min(self.batch_size, max(_FEWEST_ROWS, fitting))

    def forward(self, x: Tensor) -> Tensor:
        """The outputs of the model, as other people's attacks expect them."""
        return self.inner(x) if self.squashed else self._logits(x, 0)

    def logits(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self._logits(part, 0) for part in x.split(self.rows_per_call)])

    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float | None = 0.0
    ) -> tuple[Tensor, Tensor]:
        whole = super().margin_gradient
        if len(x) <= self.rows_per_call:
            return whole(x, y, target_class, smoothing=smoothing)
        parts = torch.arange(len(x)).tensor_split(math.ceil(len(x) / self.rows_per_call))
        found = [
            whole(x[at], y[at], None if target_class is None else target_class[at], smoothing=smoothing)
            for at in parts
        ]
        return torch.cat([logits for logits, _ in found]), torch.cat([gradient for _, gradient in found])

    def margin_gradients(self, x: Tensor, y: Tensor, classes: Tensor, smoothing: float) -> Tensor:
        """The gradients [C * N, ...] of one batch's margins to `classes` [C, N], from one forward pass."""
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            logits = (self.rough or self).differentiable_logits(x, smoothing)
            margins = [logit_margin(logits, y, target_class) for target_class in classes]
            return torch.cat([input_gradient(margin, x, retain_graph=True) for margin in margins])

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        self.passes.count_forward(len(x))
        return self._counting(as_logits(self.run(x, smoothing).float()))


def fast_copy(model: Target, x: Tensor, threat: Threat) -> FastCopy | None:
    """A copy that agrees with `model` around the few inputs `x` [N, ...], if one can be made.

    It has a `rough` copy in bfloat16 if the device has that type. Nothing is timed, so results repeat.
    """
    known = model.description
    if known.draws_numbers or known.generators or known.batch_noise or known.bridged or not known.alterable:
        return None
    if not model.has_gradients or (known.dtype, known.device) != (torch.float32, x.device):
        return None
    points = torch.cat([x[:4], threat.jitter(x[:4], 0.15)])[: model.batch_size]
    y = torch.arange(len(points), device=x.device) % model.classes
    logits, wanted = model.margin_gradient(points, y, classes := (y + 1) % model.classes)
    spread = (logits.amax(1) - logits.median(1).values if model.classes > 2 else logits.diff().abs()).max()

    def checked(dtype: torch.dtype) -> FastCopy | None:
        copy, (most_error, most_angle) = FastCopy(model, x, dtype), _AGREEMENT[dtype]
        found, gradient = copy.margin_gradient(points, y, classes)
        error, apart = (
            (found - logits).abs().max().item(),
            L2.length(L2.normalize(gradient) - L2.normalize(wanted)),
        )
        # A point must cross the copy's boundary by this much more to be sure of crossing the model's.
        copy.logit_rounding += 2 * error
        return copy if error <= most_error * spread and apart.mean() <= most_angle else None

    copy: FastCopy | None = attempt(lambda: checked(torch.float32))
    if copy and copy.products >= _WORTH_BFLOAT16 and has_bfloat16(x.device):
        copy.rough = attempt(lambda: checked(torch.bfloat16))
    return copy
