"""Any model of timm, as `timm:NAME`: an architecture to train in `run`, or a trained model for `eval`."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from robustbench_lm.data.class_map import Outputs, imagenet_outputs
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.errors import InputError, describe, missing_extra
from robustbench_lm.models.classifier import Builder, Classifier, InputSpec, Shape, image_shape
from robustbench_lm.registry import Component, add_family

PREFIX = "timm:"


def _library(name: str) -> Any:
    """Import timm, and check that it has that model."""
    try:
        import timm
    except ImportError:
        raise missing_extra(f"timm:{name}", "timm", "timm") from None
    if ":" not in name and not timm.is_model(name):
        nearest = get_close_matches(name, timm.list_models(), n=1)
        raise InputError(f"timm has no model {name!r}." + "".join(f" Did you mean {n!r}?" for n in nearest))
    return timm


def _find(name: str) -> Component:
    timm = _library(name)

    # A tag, as in resnet18.a1_in1k, names a set of weights, so it asks for them.
    def factory(*, pretrained: bool = "." in name) -> Builder:
        def build(shape: Shape, classes: int) -> nn.Module:
            channels, *size = image_shape(shape, least=1)
            settings = {"pretrained": pretrained, "in_chans": channels, "num_classes": classes}
            try:
                return timm.create_model(name, img_size=tuple(size), **settings)
            except TypeError:  # only the models that are built for one size take it
                return timm.create_model(name, **settings)

        return build

    return Component("model", PREFIX + name, factory, timm.__version__)


add_family("model", "timm", _find)


def load_timm(name: str, weights: Mapping[str, Tensor] | None) -> tuple[Classifier, InputSpec]:
    """Load a timm model behind its normalisation. With `weights` it is left untrained, with their output count."""
    timm = _library(name)
    try:
        net = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise InputError(f"cannot load timm:{name}: {describe(error)}") from error
    settings, outputs = net.pretrained_cfg, _outputs(net)
    names = settings.get("classifier")  # a distilled model has two heads
    head = tuple(f".{name}.weight" for name in (names if isinstance(names, tuple | list) else [names]))
    sizes = {len(tensor) for key, tensor in (weights or {}).items() if f".{key}".endswith(head)}
    if len(sizes) == 1 and sizes != {net.num_classes}:
        net.reset_classifier(sizes.pop())
        outputs = ()
    if not net.num_classes:
        raise InputError(f"timm:{name} is a backbone with no classifier; train one with `run`")
    return behind_preprocessing(net, timm.data.resolve_model_data_config(net), outputs)


def behind_preprocessing(
    net: nn.Module, config: Mapping[str, Any], outputs: Outputs
) -> tuple[Classifier, InputSpec]:
    """A network behind the normalisation of timm's data `config`, and what it takes."""
    from timm.data import create_transform

    channels, height, width = config["input_size"]
    transform = create_transform(**config, normalize=False)
    del transform.transforms[-1]  # the step that makes a tensor of the image
    image_format = ImageFormat(channels, (height, width), transform)
    return Classifier(net, config["mean"], config["std"]), InputSpec(
        outputs, (channels, height, width), image_format
    )


def _outputs(net: Any) -> Outputs:
    from timm.data import infer_imagenet_subset

    names = net.pretrained_cfg.get("label_names")
    if isinstance(names, list) and len(names) == net.num_classes:
        return tuple((str(name),) for name in names)
    subset = infer_imagenet_subset(net)
    return imagenet_outputs(subset) if subset else ()
