"""Finished work on disk, keyed by content."""

from robustbench_lm.store.directory import DEFAULT_STORE, RecordKind, Store
from robustbench_lm.store.locks import holding, waiting_for
from robustbench_lm.store.records import (
    FORMAT,
    PARTIAL,
    Record,
    as_keyed,
    check_format,
    content_key,
    keyed_fields,
    read_record,
    write_atomically,
    write_record,
    writing,
)
