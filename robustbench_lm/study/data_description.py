"""Describe a test set for the run folder: its fingerprints, its columns, and who each example is."""

import json

import pandas as pd
from torch import Tensor

from robustbench_lm.data import Dataset, Split
from robustbench_lm.data.content import row_digests
from robustbench_lm.data.examples import Examples
from robustbench_lm.evaluation import Protocol
from robustbench_lm.loading.fitting import EvalInputs
from robustbench_lm.migration.examples import format_1_digests
from robustbench_lm.results.schema import DatasetMetadata
from robustbench_lm.store import content_key
from robustbench_lm.threat.columns import Schema


def dataset_metadata(
    test: Split, index: Tensor, dataset: Dataset | None, protocol: Protocol
) -> DatasetMetadata:
    """Describe a data set for run.json. `dataset` is None where there is only a test split."""
    bounds = protocol.bounds
    values = "pixel values" if len(test.input_shape) == 3 else "input values"
    return DatasetMetadata(
        train=dataset.train.fingerprint if dataset else None,
        test=test.fingerprint,
        sample=content_key(test.fingerprint, index.numpy()),
        examples=len(index),
        train_size=len(dataset.train) if dataset else None,
        input_shape=list(test.input_shape),
        classes=list(dataset.classes) if dataset else [str(label) for label in range(int(test.y.max()) + 1)],
        batch_size=protocol.batch_size_for(test.input_shape),
        class_sizes=test.y.bincount().tolist(),
        eps_unit=range_unit("the training split")
        if dataset and dataset.schema
        else f"{values} in [{bounds[0]:g}, {bounds[1]:g}]",
        table=dataset.schema if dataset else None,
    )


def describe_loaded(
    inputs: EvalInputs, index: Tensor, protocol: Protocol
) -> tuple[DatasetMetadata, pd.DataFrame, list[str]]:
    """Describe the test set of a loaded model: its metadata, the `identities` at `index`, and notes on its columns."""
    data, notes = inputs.test_data, list[str]()
    metadata = dataset_metadata(inputs.test, index, data.dataset, protocol)
    metadata.classes = inputs.classes
    if schema := inputs.schema:
        metadata.table, metadata.input_shape = schema, [schema.width]
        metadata.eps_unit = range_unit(inputs.ranges_from) if schema.scaled else metadata.eps_unit
        threats = protocol.threats or dict.fromkeys(protocol.margins, ())
        notes = [f"Eps and margins are in {metadata.eps_unit}.", *schema.describe(threats)]
    return metadata, identities(inputs.test, index, data.examples, schema), notes


def range_unit(rows: str) -> str:
    return f"shares of each feature's range (largest less least value) in {rows}"


def identities(
    test: Split, index: Tensor, source: Examples, schema: Schema | None, oldest_format: int = 1
) -> pd.DataFrame:
    """The `name`, `content` and `groups` of the examples at `index`. Format 1 gave rows another `content`."""
    rows = index.tolist()
    found = {"name": list(map(source.name_of, rows)) if source.name_of else None}
    found["content"] = row_digests(source.rows.take(rows)) if schema else test.take(index).digests()
    if source.groups is not None:
        found["groups"] = [
            json.dumps(row, ensure_ascii=False) for row in source.groups.take(rows).to_dict("records")
        ]
    if schema and oldest_format == 1:
        found["format_1_content"] = format_1_digests(schema, source.rows.take(rows))
    return pd.DataFrame(found, index=rows)
