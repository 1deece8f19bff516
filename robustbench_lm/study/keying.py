"""Key the plug-ins of a study, and record their replays, by trying each on a few examples."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation.metrics import Metrics
from robustbench_lm.models import build_classifier
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks
from robustbench_lm.plugins import with_dependencies
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.training import recipe
from robustbench_lm.training.loss_state import restoring

#: The moments of a training at which a plug-in is tried, each on two examples of its own.
_PROGRESS = (0.0, 0.2, 0.4, 0.6, 0.8, 0.99)


class Keyer:
    """Gives components their final versions, for the training split `train`."""

    def __init__(self, train: Split, classes: int) -> None:
        self.classes, self.labels = classes, LabelCounts.of(train.y, classes)
        self.rows = train.sample(2 * len(_PROGRESS))
        self.sample = train.take(self.rows)
        self._models: dict[str, Spec] = {}
        self._parts: dict[str, Spec] = {}

    def model(self, spec: Spec) -> Spec:
        def try_out(build: Any) -> Iterator[Tensor]:
            net, x = build(self.sample.input_shape, self.classes), self.sample.inputs()
            yield from (net.train(training)(x[: len(x) if training else 2]) for training in (False, True))

        if (key := content_key(spec)) not in self._models:
            self._models[key] = _keyed(spec, try_out)
        return self._models[key]

    def loss(self, spec: Spec, model: Spec) -> Spec:
        def try_out(loss: Any) -> Iterator[Any]:
            hooks, net = LossHooks(loss), nets.pop()
            hooks.prepare(net, self.labels)
            for layer in (layer for layer in net.modules() if hasattr(layer, "running_var")):
                layer.eval()  # batch norm over two examples would magnify rounding
            for progress, x, y, index in self._batches():
                yield (values := hooks.values(net, x, y, progress=progress, index=index))
                if values.requires_grad:
                    values.mean().backward()
                hooks.after_step(net, progress=round(progress + 0.01, 2))
                yield [0.0, *(weight.grad.norm() for weight in net.parameters() if weight.grad is not None)]
                net.zero_grad()
            yield hooks.finish(net).eval()(self.sample.inputs(slice(2)))

        if component("loss", spec.name).built_in:
            return spec
        nets = [
            self._net(model),
            self._net(model),
        ]  # built here, so that what the model reads is not the loss's
        return _keyed(spec, try_out)

    def recipe(self, settings: TrainSettings, model: Spec) -> tuple[Spec, ...]:
        """The plug-in optimiser, schedule and augmentations that the settings name."""
        specs = {content_key(spec, model): spec for spec in recipe.specs_of(settings)}
        for key, spec in specs.items():
            if key not in self._parts:
                nets, x, y = [self._net(model), self._net(model)], self.sample.inputs(), self.sample.y
                self._parts[key] = _keyed(spec, partial(recipe.try_out, spec, net=nets.pop, x=x, y=y))
        return tuple(self._parts[key] for key in specs)

    def metric(self, spec: Spec, model: Spec) -> Spec:
        """Also refuses a plug-in that takes or returns the wrong thing."""
        if component("metric", spec.name).built_in or (net := self._net(model)) is None:
            return spec
        metrics = Metrics.rehearsal(net, self.sample)
        keyed = _keyed(spec, lambda _: (found["value"] for found in metrics.compute(spec)))
        try:
            with seeded(0, "preflight"):
                metrics.compute(spec)
        except InputError:
            raise
        except (Exception, SystemExit):  # it may need more examples
            pass
        return keyed

    def _batches(self) -> Iterator[tuple[float, Tensor, Tensor, Tensor]]:
        """Yield each moment's progress, inputs, labels and rows."""
        for progress, pair in zip(_PROGRESS, torch.arange(2 * len(_PROGRESS)).split(2), strict=True):
            pair = pair % len(self.rows)
            yield progress, self.sample.inputs(pair), self.sample.y[pair], self.rows[pair]

    def _net(self, model: Spec) -> Any:
        """An untrained model. None if it cannot be built, which the preflight reports."""
        with suppress(InputError), seeded(0, "dependencies"):
            return build_classifier(model, self.sample.input_shape, self.classes)
        return None


def _keyed(spec: Spec, try_out: Callable[[Any], Iterator[Any]]) -> Spec:
    """As `with_dependencies`, and leave the plug-in's globals as they were."""
    with restoring(component(spec.kind, spec.name).factory):
        return with_dependencies(spec, try_out)
