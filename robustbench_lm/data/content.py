"""Recognise examples by their content: in another run, and among those that a checkpoint was trained on."""

import base64
import hashlib
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from robustbench_lm.data.columns import category_key
from robustbench_lm.data.examples import Examples, class_key
from robustbench_lm.data.split import Split
from robustbench_lm.data.stream import Stream
from robustbench_lm.data.table import ROW_NAMES
from robustbench_lm.threat.columns import Schema, column_key

_BYTES = 6


def row_digests(frame: pd.DataFrame) -> list[str]:
    """A short digest of each row's own values, whatever the order and the types of the columns.

    Fractions count as float32, since saving a table again may alter their last digits.
    """

    def text(value: object) -> str:
        fraction = isinstance(value, float | np.floating) and not float(value).is_integer()
        return category_key(np.float32(value) if fraction else value)  # type: ignore[arg-type]

    columns = []
    for name in sorted((name for name in frame if column_key(name) not in ROW_NAMES), key=column_key):
        values = frame[name]
        codes, distinct = (values.map(text, "ignore") if values.dtype == object else values).factorize()
        columns.append(np.array([*map(text, distinct), ""], dtype=object)[codes])
    return [
        hashlib.sha256("\x1f".join(row).encode()).hexdigest()[: 2 * _BYTES]
        for row in zip(*columns, strict=True)
    ]


@dataclass(frozen=True)
class SeenExamples:
    """Digests, in base64, of the examples that `run` trained on and of those that it held out."""

    trained: str = ""
    held_out: str = ""

    @classmethod
    def of(cls, train: Examples, test: Examples, schema: Schema | None) -> "SeenExamples":
        return cls(
            *(base64.b64encode(b"".join(sorted(_keys(part, schema)))).decode() for part in (train, test))
        )

    def unseen(self, examples: Examples, schema: Schema | None) -> Examples:
        """The `examples` that the model was not trained on. If it was trained on them all, they all stay."""
        if not self.trained:
            return examples
        trained, held_out = (Counter(_unpacked(text)) for text in (self.trained, self.held_out))
        held, left_out, new = list[int](), list[int](), list[int]()
        for row, key in enumerate(_keys(examples, schema)):
            if held_out[key] > 0:
                held_out[key] -= 1
                held.append(row)
            elif trained[key] > 0:
                trained[key] -= 1
                left_out.append(row)
            else:
                new.append(row)
        if not left_out:
            return examples
        if not (held or new):
            return replace(
                examples, notes=(*examples.notes, "The model was trained on all of these examples.")
            )
        note = f"{len(left_out):,} examples are left out, since the model was trained on them."
        if held and new and trained.total() and 10 * len(left_out) >= len(new):
            note += f" So are {len(new):,} that it does not know, which may be edited training examples."
            new = []
        unseen = examples.take(torch.tensor(sorted(held + new)))
        return replace(unseen, notes=(*examples.notes, note))


def _keys(examples: Examples, schema: Schema | None) -> list[bytes]:
    """A digest of each example's input and label."""
    x = examples.x
    if schema and examples.frame is not None:
        inputs = row_digests(examples.frame[[column.name for column, _ in schema.placed()]])
    elif isinstance(x, Stream):
        inputs = [x.source.digest(row).hex() for row in x.rows.tolist()]
    else:
        inputs = Split(x, examples.y).digests()
    labels = list(map(class_key, examples.names))
    pairs = zip(inputs, examples.y.tolist(), strict=True)
    return [hashlib.sha256(f"{digest} {labels[y]}".encode()).digest()[:_BYTES] for digest, y in pairs]


def _unpacked(text: str) -> list[bytes]:
    packed = base64.b64decode(text)
    return [packed[start : start + _BYTES] for start in range(0, len(packed), _BYTES)]
