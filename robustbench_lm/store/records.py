"""Records keyed by content. Each is one safetensors file, written atomically and checked when read."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import date
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.dependencies import Dependencies
from robustbench_lm.errors import InputError, WriteError

FORMAT = 2
#: The names of files that are being written, or whose writer was killed.
PARTIAL = f".{'[0-9a-f]' * 32}.partial"
_HEADER = "robustbench_lm"


@dataclass(frozen=True)
class Record:
    """One stored result: metadata that JSON can hold, and named arrays."""

    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def under(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays whose names start with `prefix`, without it."""
        return {name.removeprefix(prefix): a for name, a in self.arrays.items() if name.startswith(prefix)}


def keyed_fields(value: Any) -> dict[str, Any]:
    """The fields of a dataclass that go into a key. One with `compare=False`, such as a path, stays out."""
    parts = ((part, getattr(value, part.name)) for part in fields(value) if part.compare)
    return {
        part.name: held
        for part, held in parts
        if not (KEYED_IF_SET in get_args(part.type) and held == part.default)
    }


def _plain(value: Any) -> Any:
    """Convert a value for a key."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value) and not isinstance(value, type):
        return keyed_fields(value)
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()]
    if isinstance(value, set | frozenset):
        return sorted(value)
    # Text will not do for other objects: a tensor's leaves out its middle, and most others hold an address.
    return str(value) if isinstance(value, PurePath | date | Enum) else Dependencies().add(value).digest


def content_key(*parts: Any) -> str:
    """A digest of settings, dataclasses and arrays that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_plain).encode()).hexdigest()[:32]


def as_keyed(value: Any) -> Any:
    """`value` in JSON's types. It gives the same key, and faster, so it is worth keeping for a shared part."""
    return json.loads(json.dumps(value, sort_keys=True, default=_plain))


def check_format(found: int, supported: int, what: object) -> None:
    if found > supported:
        raise InputError(
            f"{what} has format {found}, and this release reads up to format {supported}. "
            "Upgrade robustbench-lm to open it."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or an unwritable folder as what it is."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that readers see the old one or the new one, never a part."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_record(path: Path, record: Record) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in record.arrays.items()}
    metadata = json.dumps(record.metadata)
    header = {_HEADER: str(FORMAT), "facts": metadata, "checksum": content_key(metadata, arrays)}
    write_atomically(path, save(arrays, metadata=header))


def read_record(path: Path) -> Record | None:
    """The record, or None if the file is absent, damaged or not a record."""
    try:
        with safe_open(path, framework="numpy") as file:
            header: Mapping[str, str] = file.metadata() or {}
            if not header.get(_HEADER, "").isdecimal():
                return None
            check_format(int(header[_HEADER]), FORMAT, path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, ValueError):  # the last two: a damaged type or shape
        return None
    if header.get("checksum") != content_key(header.get("facts"), arrays):
        return None
    return Record(json.loads(header["facts"]), arrays)
