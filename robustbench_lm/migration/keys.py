"""Keys and fingerprints spell their parts as format 1 did, so that stored work is found where it is."""

from collections.abc import Mapping
from typing import Any

#: By attack, what format 1 called each setting that has another name today.
_STORED_NAMES = {
    "race": {"target_classes": "rivals", "rounds": "heats", "round_budget": "heat_budget"},
    "boundary-walk": {"target_classes": "rivals", "rounds": "heats"},
}


def entry_as_stored(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A suite's entry, in JSON's types, with the names that its settings had in format 1."""
    return _renamed(entry, _stored_names(entry))


def entry_as_today(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `entry_as_stored`."""
    return _renamed(entry, {old: new for new, old in _stored_names(entry).items()})


def _stored_names(entry: Mapping[str, Any]) -> dict[str, str]:
    built_in = entry["spec"]["version"].isdecimal()
    return _STORED_NAMES.get(entry["spec"]["name"], {}) if built_in else {}


def _renamed(entry: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    settings = {names.get(name, name): value for name, value in entry["spec"]["settings"].items()}
    given = {"given": [names.get(name, name) for name in entry["given"]]} if "given" in entry else {}
    return {**entry, "spec": entry["spec"] | {"settings": settings}, **given}


def training_as_stored(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a training's key, in JSON's types, as format 1 spelt those that it had."""
    regime, selection = dict(parts["regime"]), parts["selection"]
    spec = regime["spec"]
    if not spec or (spec["name"] in ("symmetric", "asymmetric", "file") and spec["version"] == "1"):
        settings = (regime.pop("spec") or {}).get("settings", {})
        regime |= {"class_map": settings.get("class_map", []), "labels": settings.get("labels")}
    if selection and (protocol := selection["protocol"]):
        suite = {"entries": list(map(entry_as_stored, protocol["suite"]["entries"]))}
        selection = selection | {"protocol": protocol | {"suite": suite}}
    return {**parts, "regime": regime, "selection": selection}
