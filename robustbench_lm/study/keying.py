"""Key the plug-ins of a study by trying them on two examples, and by whether release 0.1.0 ran them as today."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustbench_lm.data import Split
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation.metrics import Metrics
from robustbench_lm.models import build_classifier, forward_with_features, head_of, layer_names
from robustbench_lm.models.layers import wrappers
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks, structure
from robustbench_lm.plugins import with_dependencies
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key

#: Added to the version of a loss that release 0.1.0 trained wrongly, so that its stored weights are not reused.
_REVISED = "-revised"


class Keyer:
    """Gives components their final versions, for the data set from which `pair` was taken."""

    def __init__(self, pair: Split, classes: int) -> None:
        self.pair, self.classes = pair, classes
        self._models: dict[str, Spec] = {}
        self._misread: dict[str, set[str]] = {}

    def model(self, spec: Spec) -> Spec:
        if (key := content_key(spec)) not in self._models:
            shape, inputs = self.pair.input_shape, self.pair.inputs()
            self._models[key] = with_dependencies(spec, lambda build: build(shape, self.classes)(inputs))
        return self._models[key]

    def loss(self, spec: Spec, model: Spec) -> Spec:
        new_hooks = []

        def try_out(net: nn.Module, loss: Any) -> None:
            hooks, before = LossHooks(loss), _trainable(net)
            new_hooks.append(_asks_for_more(hooks))
            hooks.prepare(net, LabelCounts.of(self.pair.y, self.classes))
            new_hooks.append(bool(hooks.parameters()) or _trainable(net) != before)
            hooks.rehearse(net, self.pair.inputs(), self.pair.y)

        if not component("loss", spec.name).built_in:
            # Built here, so that what the model reads does not count for the loss.
            spec = with_dependencies(spec, partial(try_out, self._net(model)))
        revised = any(new_hooks) or ((used := _parts_used(spec)) and used & self._misread_parts(model))
        return replace(spec, version=spec.version + _REVISED) if revised else spec

    def metric(self, spec: Spec, model: Spec) -> Spec:
        """Also refuses a plug-in that takes or returns the wrong thing."""
        if component("metric", spec.name).built_in or (net := self._net(model)) is None:
            return spec
        metrics = Metrics.rehearsal(net, self.pair)
        keyed = with_dependencies(spec, lambda _: metrics.compute(spec))
        try:
            with seeded(0, "preflight"):
                metrics.compute(spec)
        except InputError:
            raise
        except (Exception, SystemExit):  # it may need more than two examples
            pass
        return keyed

    def _net(self, model: Spec) -> Any:
        """An untrained model. None if it cannot be built, which the preflight reports."""
        with suppress(InputError), seeded(0, "dependencies"):
            return build_classifier(model, self.pair.input_shape, self.classes)
        return None

    def _misread_parts(self, model: Spec) -> set[str]:
        """What release 0.1.0 missed in a user's model: `layers` inside a wrapper, or a `tail` after the head."""
        if (key := content_key(model)) not in self._misread:
            found = self._misread[key] = set()
            if not component("model", model.name).built_in and (net := self._net(model)) is not None:
                if len(wrappers(net)) > 1 and layer_names(net)[1:]:
                    found.add("layers")
                with suppress(Exception), seeded(0, "dependencies"), torch.no_grad():
                    logits, features = forward_with_features(net.eval(), self.pair.inputs())
                    found |= set() if logits.equal(head_of(net)(features)) else {"tail"}
        return self._misread[key]


def _trainable(net: nn.Module) -> tuple[list[Any], set[nn.Parameter]]:
    return structure(net), {weight for weight in net.parameters() if weight.requires_grad}


def _asks_for_more(hooks: LossHooks) -> bool:
    """Whether the loss has a hook, or takes a keyword, that release 0.1.0 did not know."""
    prepare = hooks.hooks.get("prepare")
    return bool(hooks.hooks.keys() - {"prepare"} or (prepare and prepare.keywords) or hooks.asks_for("index"))


def _parts_used(loss: Spec) -> set[str]:
    """Whether the loss goes by the model's `layers`, and whether it replaces the output before a `tail`."""
    if (found := component("loss", loss.name)).built_in:
        by_group = loss.name == "large-margin" and not {"all", "hidden"}.isdisjoint(loss.settings["layers"])
        return {"layers"} if by_group else {"tail"} if loss.name == "l-softmax" else set()
    files = [Path(file) for file in (found.file, *loss.sources)]
    code = b"".join(file.read_bytes() for file in files if file.is_file())
    names = {"layers": rb"large_margin|layer_names", "tail": rb"l_softmax\b"}
    return {part for part, pattern in names.items() if not files[0].is_file() or re.search(pattern, code)}
