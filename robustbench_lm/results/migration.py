"""Read the manifests of earlier releases as today's."""

import json
from importlib.resources import files
from typing import Any

from robustbench_lm.config import default_batch_size
from robustbench_lm.results.schema import AttackMetadata, Manifest


def with_attacks(manifest: Manifest, other: Manifest) -> Manifest:
    """Fill in the attacks and batch size of a manifest of release 0.1.0, which has only their fingerprint.

    That release's shipped suites are on file, and a user's own entries are taken to be those of `other`. The
    result is used only if it has the recorded fingerprint.
    """
    if manifest.protocol.attacks is not None:
        return manifest
    released = json.loads((files(__package__) / "suites-0.1.0.json").read_bytes())
    # The suite "" holds the attacks that measure margins where no other does.
    own, added = [], [listed["name"] for listed in released[""]]
    for entry in (e for e in other.protocol.attacks or () if not e.shipped_in and e.name not in added):
        spec: dict[str, Any] = entry.spec | {
            "version": "-".join(entry.spec["version"].split("-")[:2])
        }  # its own file's alone
        if spec["name"] in released:
            given = {key: spec["settings"][key] for key in entry.given}
            spec = released[spec["name"]][0]["spec"]
            spec = spec | {"settings": spec["settings"] | given}
        own.append(entry.model_copy(update={"spec": spec, "ran": True}))
    entries: dict[str, AttackMetadata] = {}
    for name in manifest.protocol.suite:
        for entry in [AttackMetadata(**listed) for listed in released.get(name, ())] or own:
            entries.setdefault(entry.name, entry)
    covered = {norm for entry in entries.values() if entry.role == "margin" for norm in entry.norms}
    defaults = [AttackMetadata(**listed) for listed in released[""] if listed["norms"][0] not in covered]
    options = manifest.config.get("evaluate", manifest.config)
    protocol = manifest.protocol.model_copy(
        update={
            "attacks": [*entries.values(), *defaults],
            "suite_versions": {entry.shipped_in: 1 for entry in entries.values() if entry.shipped_in},
            "transfer": options.get("transfer", False),
            "exact_seconds": options.get("exact_seconds"),
        }
    )
    for size in (options.get("batch_size"), *(data.batch_size for data in other.datasets.values())):
        if protocol.fingerprint(size) == protocol.suite_fingerprint:
            datasets = {
                name: data.model_copy(update={"batch_size": size or default_batch_size(data.input_shape)})
                for name, data in manifest.datasets.items()
            }
            return manifest.model_copy(update={"protocol": protocol, "datasets": datasets})
    return manifest
