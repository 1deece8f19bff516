"""Serve the stored work of a plug-in only while it does what it did then.

A key holds what can be known before the work. Each record also has evidence of the rest: its plug-ins' replays, and
the files and environment variables that they named or read while the work was done.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch

from robustbench_lm.dependencies import Dependencies, current_digest
from robustbench_lm.plugins import PREFIX
from robustbench_lm.reads import Reads
from robustbench_lm.registry import Spec, component
from robustbench_lm.replay import Replay
from robustbench_lm.store import Record, RecordKind, Store, as_keyed, content_key
from robustbench_lm.training.loss_state import restoring

#: Its name in a record's metadata.
EVIDENCE = "plug_in_evidence"
Work = Callable[[Any, Store, torch.device], None]


def specs_in(part: Any) -> Iterator[Spec]:
    """The components that go into the key of a training, a trial or a measurement."""
    if isinstance(part, Spec):
        yield part
    elif is_dataclass(part) or isinstance(part, tuple):
        held = part if isinstance(part, tuple) else (getattr(part, f.name) for f in fields(part) if f.compare)
        for inner in held:
            yield from specs_in(inner)


class PlugIns:
    """The plug-ins that take part in one piece of work."""

    def __init__(self, subject: Any) -> None:
        self.specs = [spec for spec in specs_in(subject) if spec.replay]
        self.replays: list[Replay] = [spec.replay for spec in self.specs if spec.replay]
        components = [component(spec.kind, spec.name) for spec in self.specs]
        self.factories, self.homes = [c.factory for c in components], [c.file for c in components]
        self.folder = Path(*self.homes[:1]).absolute().parent

    def evidence(self, reads: Reads) -> dict[str, Any]:
        """A named file that has changed since the run began is taken for an output, such as a log."""
        named = {file: digest for replay in self.replays for file, digest in replay.files.items()}
        files = {file: current_digest(file) for file in {*named, *reads.read, *reads.texts} - reads.written}
        return {
            "replays": [replay.stored() for replay in self.replays],
            "files": {self._portable(f): now for f, now in sorted(files.items()) if named.get(f, now) == now},
            "variables": {name: _variable(name) for replay in self.replays for name in replay.variables},
        }

    def compute_as(self, metadata: dict[str, Any]) -> bool:
        """Whether they compute what they did when that record was made."""
        stored = metadata.get(EVIDENCE, {}).get("replays", [])
        return len(stored) == len(self.replays) and all(map(Replay.agrees_with, self.replays, stored))

    def are_as(self, metadata: dict[str, Any]) -> bool:
        """Whether they also have the same files and environment variables."""
        if not (self.specs and self.compute_as(metadata)):
            return not self.specs
        files, variables = metadata[EVIDENCE]["files"], metadata[EVIDENCE]["variables"]
        return all(current_digest(self.located(file)) == digest for file, digest in files.items()) and all(
            _variable(name) == digest for name, digest in variables.items()
        )

    def located(self, file: str) -> str:
        return str(self.folder / file)

    def _portable(self, file: str) -> str:
        """A file in the plug-in's folder is named from there, so that the folder can be moved or copied."""
        return file.removeprefix(f"{self.folder}{os.sep}")


def _variable(name: str) -> str:
    return content_key(name, os.environ.get(name))  # a digest, since it may be a secret


def reject_changed(
    store: Store,
    kind: RecordKind,
    subjects: Iterable[Any],
    holds: Callable[[PlugIns, dict[str, Any]], bool] = PlugIns.are_as,
) -> None:
    """Have the store treat a subject's record as missing, unless its evidence `holds`."""
    for subject in subjects:
        found = store.metadata(kind, subject.key)
        if found and (plug_ins := PlugIns(subject)).specs and not holds(plug_ins, found):
            store.reject(kind, subject.key)


def with_evidence(work: Work, subject: Any, store: Store, device: torch.device) -> None:
    """Do a job, and add its spec and the evidence to each record that it stores.

    A plug-in file's globals are left as they were, so that no job depends on those before it.
    """
    plug_ins = PlugIns(subject)
    code = {*plug_ins.homes, *(file for spec in plug_ins.specs for file in spec.sources)}
    reads, factories = Reads(code.__contains__), plug_ins.factories
    Dependencies().add(factories).clear_caches()
    with restoring([f for f in factories if f.__module__.startswith(PREFIX)]), reads.of_files():
        work(subject, _Recording(store.root, subject=subject, plug_ins=plug_ins, reads=reads), device)


def for_part(store: Store, spec: Any, used: Any) -> Store:
    """A job's store for one part of its work, which `spec` describes, and in which the plug-ins of `used` take part."""
    return replace(store, subject=spec, plug_ins=PlugIns(used)) if isinstance(store, _Recording) else store


@dataclass(frozen=True, kw_only=True)
class _Recording(Store):
    """A store for one job. It hands out a part or an interrupted attempt only if that one's evidence holds."""

    #: What the records are of. Each holds this as its `spec`.
    subject: Any = field(compare=False)
    plug_ins: PlugIns = field(compare=False)
    reads: Reads = field(compare=False)

    def put(self, kind: RecordKind, key: str, record: Record) -> None:
        self._inherit(record)
        added = {EVIDENCE: self.plug_ins.evidence(self.reads)}
        added |= {} if kind == "unfinished" else {"spec": as_keyed(self.subject)}
        super().put(kind, key, Record(record.metadata | added, record.arrays))

    def get(self, kind: RecordKind, key: str) -> Record | None:
        record = super().get(kind, key)
        if record and kind in ("parts", "unfinished"):
            if not self.plug_ins.are_as(record.metadata):
                return None
            self._inherit(record)
        return record

    def _inherit(self, record: Record) -> None:
        """Work that goes on from a record depends on the files that were read for that one."""
        self.reads.read.update(map(self.plug_ins.located, record.metadata.get(EVIDENCE, {}).get("files", ())))
