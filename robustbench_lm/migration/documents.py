"""The JSON of a run's manifest and of a checkpoint's origin, as today's."""

from typing import Any

from robustbench_lm.migration.keys import entry_as_today
from robustbench_lm.migration.tables import schema_as_today


def manifest_as_today(content: dict[str, Any]) -> dict[str, Any]:
    """The contents of run.json. What only another run can tell is left to `pairs.comparable`."""
    if content["format"] != 1:
        return content
    protocol = content["protocol"]
    if protocol.get("attacks"):
        protocol = protocol | {"attacks": list(map(entry_as_today, protocol["attacks"]))}
    datasets = {
        name: data | {"table": data.get("table") and schema_as_today(data["table"])}
        for name, data in content["datasets"].items()
    }
    return content | {"protocol": protocol, "datasets": datasets}


def origin_as_today(origin: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint says of its training data. Without `seen`, it knows that by its fingerprint alone."""
    if "seen" in origin:
        return origin | {"seen": origin["seen"] or {}}
    scale = origin.get("scale") or {}
    schema = schema_as_today(scale) if scale else None
    return {"train": origin["train"], "schema": schema, "label": scale.get("label"), "seen": None}
