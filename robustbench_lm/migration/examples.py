"""Recognise the examples that a baseline or a checkpoint of format 1 knows by their encoded values."""

import pandas as pd
import torch

from robustbench_lm.data.columns import category_key
from robustbench_lm.data.content import SeenExamples
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import Examples, class_key, four_to_one, in_order
from robustbench_lm.data.split import Split
from robustbench_lm.data.stream import Stream
from robustbench_lm.threat.columns import Schema

#: Limits on the search for the rows that a file had before more were appended.
_MOST_APPENDED, _VALUES_TRIED = 1000, 2 * 10**8


def format_1_digests(schema: Schema, frame: pd.DataFrame) -> list[str]:
    """The digests that format 1 gave the rows. It clipped those of a network that `run` trained to [0, 1]."""
    trained = any(column.fill for column in schema.columns)
    batches = (x.clamp(0, 1) if trained else x for x in _encoding(schema, frame).batches())
    return [digest for x in batches for digest in Split(x, x[:, 0]).digests()]


def seen_by_fingerprint(examples: Examples, fingerprint: str, schema: Schema | None) -> SeenExamples | None:
    """Find the split that a checkpoint knows by its fingerprint alone, before any rows were appended."""
    x = _encoding(schema, examples.rows).features() if schema else examples.x
    x = x.float().clamp(0, 1) if isinstance(x, torch.Tensor) and x.dtype != torch.uint8 else x
    tries = 1 if isinstance(x, Stream) else 1 + _VALUES_TRIED // x.numel()
    for count in range(len(x), max(1, len(x) - min(tries, _MOST_APPENDED)), -1):
        train, test = four_to_one(examples.y[:count])
        if Split(x[train], examples.y[train]).fingerprint == fingerprint:
            return SeenExamples.of(examples.take(train), examples.take(test), schema)
    return None


def _encoding(schema: Schema, frame: pd.DataFrame) -> Encoding:
    """The rows as format 1 encoded them, by which its baselines and checkpoints know them."""
    columns = []
    for column in (column.but(unused=False) for column in schema.columns):
        if column.categories == (False, True) and isinstance(column.categories[0], bool):
            column = column.but(kind="whole", categories=(), fill=(), low=float(frame[column.name].all()))
        elif column.categories:
            by_key = {class_key(category_key(category)): category for category in column.categories}
            column = column.but(categories=tuple(by_key[key] for key in in_order(by_key)))
        columns.append(column)
    return Encoding(schema.with_columns(columns), frame)
