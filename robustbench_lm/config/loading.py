"""From a preset, file or mapping, with `--set` overrides, to a validated config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustbench_lm.config.files import find_shipped, parse_yaml, read_yaml
from robustbench_lm.config.schema import Config, named_methods
from robustbench_lm.config.settings import validate
from robustbench_lm.errors import InputError, located


@dataclass(frozen=True)
class LoadedConfig:
    """A config, what to call it in messages, and the folder that its relative paths start from."""

    config: Config
    origin: str
    folder: Path


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> LoadedConfig:
    """Read `source` and apply each `KEY=VALUE` of `overrides`, where KEY is dotted and VALUE is YAML."""
    if isinstance(source, Mapping):
        data, origin, folder = dict(source), "config", Path.cwd()
    else:
        path = find_shipped("configs", source)
        data, origin = read_yaml(path), str(source)
        folder = path.resolve().parent if path == Path(source).expanduser() else Path.cwd()
        if not isinstance(data, dict):
            raise InputError(f"{origin}: expected keys such as `dataset` and `methods`")
        data.setdefault("name", path.stem)
    for override in overrides:
        with located(f"--set {override}"):
            key, equals, text = override.partition("=")
            if not (equals and key.strip()):
                raise InputError("expected KEY=VALUE, such as train.epochs=5")
            if key.strip().startswith("methods."):
                data = {**data, "methods": _spelt_out(data.get("methods"))}
            data = with_value(data, key.strip(), parse_yaml(text))
    with located(origin):
        return LoadedConfig(validate(Config, data), origin, folder)


def _spelt_out(methods: Any) -> Any:
    """Expand the shorthands `[hinge]` and `NAME: hinge`, so that a key can be set inside a method."""
    methods = named_methods(methods)
    if isinstance(methods, Mapping):
        return {name: {"loss": given} if isinstance(given, str) else given for name, given in methods.items()}
    return methods


def with_value(data: Any, key: str, value: Any) -> dict[str, Any]:
    """A copy of the mapping `data` with the dotted `key` set."""
    if isinstance(data, str):  # the shorthand `dataset: mnist`
        data = {"name": data}
    if not isinstance(data, Mapping | None):
        raise InputError(f"cannot set {key!r} inside {data!r}; give the whole value instead")
    data = dict(data or {})
    # A method's name may itself hold a dot.
    head = max((name for name in map(str, data) if key.startswith(f"{name}.")), key=len, default=None)
    head = key if key in data else head or key.partition(".")[0]
    rest = key[len(head) + 1 :]
    return {**data, head: with_value(data.get(head), rest, value) if rest else value}
