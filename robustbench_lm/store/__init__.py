"""Finished work on disk, keyed by content."""

from robustbench_lm.store.locks import holding, waiting_for
from robustbench_lm.store.records import (
    FORMAT,
    PARTIAL,
    Record,
    as_keyed,
    check_format,
    content_key,
    read_record,
    write_atomically,
    write_record,
    writing,
)
from robustbench_lm.store.shelves import DEFAULT_STORE, Shelf, Store

__all__ = [
    "DEFAULT_STORE",
    "FORMAT",
    "PARTIAL",
    "Record",
    "Shelf",
    "Store",
    "as_keyed",
    "check_format",
    "content_key",
    "holding",
    "read_record",
    "waiting_for",
    "write_atomically",
    "write_record",
    "writing",
]
