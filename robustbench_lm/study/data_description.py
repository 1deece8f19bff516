"""Describe a test set for the run folder: its fingerprints, its columns, and who each example is."""

import pandas as pd
from torch import Tensor

from robustbench_lm.data import Dataset, Split
from robustbench_lm.data.columns import column_names
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.scaling import Scale, range_unit
from robustbench_lm.evaluation import Protocol
from robustbench_lm.results.schema import DatasetMetadata, TableMetadata
from robustbench_lm.store import content_key
from robustbench_lm.threat import Constraints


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
        if dataset and dataset.scale
        else f"{values} in [{bounds[0]:g}, {bounds[1]:g}]",
    )


def table_metadata(
    source: Examples, scale: Scale | None, constraints: Constraints | None
) -> TableMetadata | None:
    """Describe the columns, if the examples are rows with named, scaled or constrained features."""
    if not (source.columns or scale or constraints):
        return None
    names = column_names(source)
    scale = scale or Scale((0.0,) * len(names), (1.0,) * len(names))
    roles = {role: getattr(constraints, role, ()) for role in ("fixed", "integer", "categorical")}
    return TableMetadata.model_validate({"columns": names, "low": scale.low, "span": scale.span} | roles)


def identities(test: Split, index: Tensor, source: Examples) -> pd.DataFrame:
    """The `name` and `content` of the examples at `index`, by their index."""
    rows = index.tolist()
    names = list(map(source.name_of, rows)) if source.name_of else None
    return pd.DataFrame({"name": names, "content": test.take(index).digests()}, index=rows)
