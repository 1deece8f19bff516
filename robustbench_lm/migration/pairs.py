"""Complete a run of format 1 with what only the run that it is compared with can tell."""

import json
from dataclasses import replace
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from robustbench_lm.config import default_batch_size
from robustbench_lm.migration.keys import entry_as_stored, entry_as_today
from robustbench_lm.migration.tables import comparable_schema
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import AttackMetadata, Gaps, Manifest

#: The first evaluator had no defence against masked gradients, and could not raise these warnings.
_FIRST_EVALUATOR = Gaps(
    trusts_gradients=True,
    warnings_not_sought=("black-box", "unreliable-gradients", "unstable-predictions", "weak-suite"),
)


def comparable(old: Run, new: Run) -> tuple[Run, Run]:
    """Both runs in today's terms, each with its `gaps`. They are for comparing, and not to be written."""
    a, b = old.manifest, new.manifest
    if a.protocol.suite_fingerprint != b.protocol.suite_fingerprint:
        a, b = _with_attacks(a, b), _with_attacks(b, a)
    if any(data.table and data.table.from_features for data in a.datasets.values()):
        content = new.examples["format_1_content"].fillna(new.examples["content"])
        new = replace(new, examples=new.examples.assign(content=content))
    return replace(old, manifest=_with_gaps(_with_tables(a, b))), replace(new, manifest=_with_gaps(b))


def _with_gaps(manifest: Manifest) -> Manifest:
    """The fingerprint of a format 1 `eval` missed the code that a model file holds."""
    gaps = _FIRST_EVALUATOR if manifest.protocol.evaluator_version == 1 else Gaps()
    partial = manifest.format == 1 and manifest.kind == "eval"
    return manifest.model_copy(update={"gaps": replace(gaps, partial_fingerprints=partial)})


def _with_tables(manifest: Manifest, other: Manifest) -> Manifest:
    protocol, datasets = manifest.protocol, dict(manifest.datasets)
    least_eps = min((eps for grid in protocol.threats.values() for eps in grid if eps), default=0)
    for name, data in manifest.datasets.items():
        theirs = next(iter(other.datasets.values())) if other.kind == "eval" else other.datasets.get(name)
        if data.table and theirs and theirs.table and data.table.from_features > theirs.table.from_features:
            table = comparable_schema(data.table, theirs.table, least_eps)
            datasets[name] = data.model_copy(update={"table": table})
    # Format 1 widened the bounds to hold a scaled table's rows. Today they are no limit for one.
    if all(data.table and data.table.scaled for data in other.datasets.values()):
        protocol = protocol.model_copy(update={"bounds": other.protocol.bounds})
    return manifest.model_copy(update={"protocol": protocol, "datasets": datasets})


def _with_attacks(manifest: Manifest, other: Manifest) -> Manifest:
    """Fill in the attacks and batch size of a manifest of the first release, which has only their fingerprint.

    That release's shipped suites are on file, and a user's own entries are taken to be those of `other`. The
    result is used only if it has the recorded fingerprint.
    """
    if manifest.protocol.attacks is not None:
        return manifest
    released = json.loads((files(__package__) / "first-suites.json").read_bytes())
    # The suite "" holds the attacks that measure margins where no other does.
    own, added = [], [listed["name"] for listed in released[""]]
    for entry in (e for e in other.protocol.as_listed() if not e.shipped_in and e.name not in added):
        entry = AttackMetadata(**entry_as_stored(entry.model_dump()))
        own_file_alone = "-".join(entry.spec["version"].split("-")[:2])
        spec: dict[str, Any] = entry.spec | {"version": own_file_alone}
        if spec["name"] in released:
            given = {key: spec["settings"][key] for key in entry.given}
            spec = released[spec["name"]][0]["spec"]
            spec = spec | {"settings": spec["settings"] | given}
        own.append(entry.model_copy(update={"spec": spec, "ran": True}))
    entries: dict[str, AttackMetadata] = {}
    for name in manifest.protocol.suite:
        for entry in [AttackMetadata(**listed) for listed in released.get(name, ())] or own:
            if entries.setdefault(entry.name, entry).keyed() != entry.keyed():
                longer = f"{entry.name}-{PurePath(name).stem}"
                entries[longer] = entry.model_copy(update={"name": longer})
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
            attacks = [AttackMetadata(**entry_as_today(e.model_dump())) for e in protocol.attacks or ()]
            protocol = protocol.model_copy(update={"attacks": attacks})
            return manifest.model_copy(update={"protocol": protocol, "datasets": datasets})
    return manifest
