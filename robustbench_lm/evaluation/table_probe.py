"""Try a model on a table's rows before any attack: in which form it takes them, and which values it fails on."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.special import xlogy
from torch import Tensor, nn

from robustbench_lm.attacks.target import Target, attempt
from robustbench_lm.data.columns import is_numeric
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.split import Split
from robustbench_lm.errors import InputError, describe, is_device_fault
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.models.adapters import Predictor
from robustbench_lm.models.probe import scores_of
from robustbench_lm.models.table_input import (
    Container,
    Feature,
    OnTable,
    TableInput,
    in_words,
    layouts,
    layouts_with_more_categories,
    named_features,
    one_hot,
)
from robustbench_lm.models.table_model import feature_names, trained_on
from robustbench_lm.models.user import UserModel
from robustbench_lm.seeds import seeded
from robustbench_lm.threat.columns import Schema, column_key, listed

_SAMPLE, _TRIED, _CHECKED_AT_ONCE = 256, 16, 4096
#: How much better, as a log-likelihood, the predictions must explain the labels for a later layout to win.
_EVIDENCE = 5
_MOST_OTHER_LAYOUTS = 100


class TableProbe:
    """Holds a sample of the rows, complete ones first, since a model that fails on the others needs its own message."""

    def __init__(
        self, encoding: Encoding, examples: Examples, attacked: int | None, batch_size: int | None
    ) -> None:
        self.encoding, self.examples, self.batch_size = encoding, examples, batch_size
        order = Split(examples.x, examples.y).sample(None).numpy()
        complete = order[~np.isnan(encoding.values[order]).any(1)]
        self.attacked, rows = (
            np.sort(order[:attacked]),
            (complete if len(complete) >= _TRIED else order)[:_SAMPLE],
        )
        self.rows = np.resize(rows, max(len(rows), _TRIED))
        self.x = encoding.encode(self.rows)

    def connected(
        self, model: UserModel, layout: Schema, first: Container, *, complete: bool
    ) -> tuple[nn.Module, list[str]]:
        """The model behind the form in which it takes the rows, and notes. Of several, the labels tell which it is.

        `complete` says that `layout` is the training table's, and so has every category.
        """
        candidates = list(self._candidates(model, layout, first))
        running: list[tuple[float, str, list[Feature], nn.Module]] = []
        for way, features, modules in candidates:
            for module in map(self._best_spelt, modules):
                if (fit := self._fit(module)) > -np.inf:
                    running.append((fit - (_EVIDENCE if running else 0), way, features, module))
                    break
        if not running:
            raise self._failure(candidates[0][2][0], candidates[0][1])
        _, way, features, module = max(running, key=lambda found: found[0])
        self._check(module)
        if feature_names(model) or trained_on(model):
            return module, []
        if not complete and any(feature.category for feature in features):
            self._check_complete(module, layouts_with_more_categories(layout, len(features)))
        notes = [f"The model is given {len(features)} columns, in this order: {in_words(features)}."]
        if len(running) > 1:
            notes.append(
                f"It gets the categories {way}, since no other layout that it runs on fits the labels better."
            )
        return module, notes

    def _fit(self, module: nn.Module) -> float:
        scores = attempt(partial(self._first_scores, module))
        return -np.inf if scores is None else _evidence(scores, self.examples.y[self.rows])

    def _best_spelt(self, module: nn.Module) -> nn.Module:
        """Give the model text with its padding, as pandas reads it, unless it fits the labels better without."""
        if not (self.examples.as_written and isinstance(feed := getattr(module, "feed", None), TableInput)):
            return module
        return max(_fed(module, replace(feed, spelling=self.examples.as_written)), module, key=self._fit)

    def _check_complete(self, module: nn.Module, others: Iterator[list[Feature]]) -> None:
        """Refuse a layout that has the model's width by coincidence, since one of the `others` fits much better."""
        fit, tried = self._fit(module), list(islice(others, _MOST_OTHER_LAYOUTS))
        for features in tried:
            if isinstance(module, OnTable):
                other: nn.Module = OnTable(module.model, self.encoding, features)
            else:
                other = _fed(module, replace(module.feed, features=features))  # type: ignore[type-var]
            if self._fit(other) > fit + _EVIDENCE + np.log(len(tried)):
                raise InputError(
                    "the model does not name its columns, and seems to have dummies for a category that these rows "
                    "lack. Give the table that it was fitted on, with --train-data (`train_data=` in Python)."
                )

    def _candidates(
        self, model: UserModel, layout: Schema, first: Container
    ) -> Iterator[tuple[str, list[Feature], list[nn.Module]]]:
        """Each layout that the model may take, and the model behind each container that it may take it in."""
        module, encoding, names, own = model.module, self.encoding, feature_names(model), trained_on(model)
        if names:
            ways = {"as they are": named_features(names, encoding.frame)}
        elif own:
            ways = {"one-hot": [f for c, _ in own.placed() for f in one_hot(c) or [Feature(c.name, c.name)]]}
        else:
            ways, width = layouts(layout), module.width if isinstance(module, Predictor) else None
            ways = {way: features for way, features in ways.items() if len(features) == width} or ways
        # A function that is given a data frame most likely takes that frame.
        if first == "frame" and isinstance(module, Predictor) and not (names or module.width):
            ways = {"in the data frame": [Feature(name, name) for name in encoding.frame]} | ways
        for way, features in ways.items():
            if isinstance(module, Predictor):
                arrays: list[Container] = [
                    "array" if module.width or first == "array" else "float64",
                    "float64",
                ]
                containers: list[Container] = (
                    ["frame", "categories"]
                    if names or way == "in the data frame"
                    else [*arrays, "frame", "float32"]
                )
                feeds = (TableInput(encoding, features, container) for container in dict.fromkeys(containers))
                yield way, features, [_fed(module, feed) for feed in feeds]
            elif all(f.category is not None or is_numeric(encoding.frame[f.column]) for f in features):
                yield way, features, [OnTable(module, encoding, features, own, scaled=model.takes_scaled)]

    def _first_scores(self, module: nn.Module) -> Tensor:
        if isinstance(module, Predictor):
            module.adopt(self.examples.names, self.x[:2])
        return self._scores(module, self.x)

    def _scores(self, module: nn.Module, x: Tensor) -> Tensor:
        size = self.batch_size or _CHECKED_AT_ONCE
        batches = (x.repeat(2, 1) if len(x) < min(2, size) else x).tensor_split(-(-len(x) // size))
        with eval_mode(module), torch.no_grad(), seeded(0, "probe"):
            return torch.cat([scores_of(module(batch), len(batch)).cpu() for batch in batches])[: len(x)]

    def _failure(self, module: nn.Module, features: list[Feature]) -> InputError:
        """Make the error for a model that runs on no form. `Target` knows the usual causes."""
        try:
            with eval_mode(module):
                Target(module, self.x[:2], self.batch_size or _SAMPLE)
        except InputError as error:
            given = f"{len(features)} columns ({in_words(features)})"
            message = str(error).replace(f"inputs of shape {self.encoding.shape}", given)
            return InputError(
                f"{message} Leave out columns that are no features with --ignore. "
                "If the rows lack a category, give --train-data."
            )
        return self._failing_row(module, self.rows)

    def _check(self, module: nn.Module) -> None:
        """Refuse to go on unless the model gets each attacked row as it is, and decides it as it does by itself."""
        for rows in np.array_split(self.attacked, -(-len(self.attacked) // _CHECKED_AT_ONCE)):
            self.encoding.check_round_trip(rows)
            if not self._takes(module, x := self.encoding.encode(rows)):
                raise self._failing_row(module, rows)
            if isinstance(module, Predictor) and isinstance(module.feed, TableInput):
                module.check_decisions(x, module.feed.of(self.encoding.frame.take(rows)))

    def _takes(self, module: nn.Module, x: Tensor) -> bool:
        scores = attempt(lambda: self._scores(module, x))
        return scores is not None and not scores.isnan().any()

    def _failing_row(self, module: nn.Module, rows: np.ndarray) -> InputError:
        """Make the error that names one of the `rows` on which the model fails."""
        while len(rows) > 1:
            first, second = np.array_split(rows, 2)
            rows = second if self._takes(module, self.encoding.encode(first)) else first
        gaps = zip(self.encoding.placed, np.isnan(self.encoding.values[rows[0]]), strict=True)
        names = [column.name for (column, _), gap in gaps if gap]
        row = f"{self.examples.place(int(rows[0]))}: the model fails on this row"
        row += f", whose {listed(names)} is missing or unknown" if names else ""
        try:
            self._scores(module, self.encoding.encode(rows))
        except Exception as error:
            if is_device_fault(error):
                raise
            return InputError(f"{row}: {describe(error)}")
        return InputError(f"{row}: its output is NaN")

    def refused(
        self, module: nn.Module, known: Mapping[str, Sequence[Any]]
    ) -> tuple[dict[str, tuple[float, float]], list[str]]:
        """Find the numbers that the model fails on, as an encoder fails on month 13.

        Returns the limits of the columns that have any, and the columns in which it takes only a list of values.
        """
        encoding, valid = self.encoding, self.encoding.constraints()
        names, limits, beyond, between = {}, {}, {}, {}
        for (column, (at, *_)), values in zip(encoding.placed, encoding.values.T, strict=True):
            fitted = [
                v for v in known.get(column_key(column.name), ()) if isinstance(v, int | float | np.number)
            ]
            values = np.unique(np.append(values, np.array(fitted, float)))
            if column.is_number and not column.held and len(values := values[np.isfinite(values)]):
                step = 1 if column.kind == "whole" else column.span / 7
                inner = values[:-1] + 1 if column.kind == "whole" else (values[:-1] + values[1:]) / 2
                names[at], limits[at] = column.name, (float(values[0]), float(values[-1]))
                beyond[at], between[at] = values[[0, -1]] + [-step, step], np.setdiff1d(inner, values)

        def fails(tried: Mapping[int, np.ndarray]) -> bool:
            points = self.x[:_TRIED].clone()
            for at in (at for at in tried if len(tried[at])):
                features = np.resize((tried[at] - encoding.low[at]) / encoding.span[at], _TRIED)
                points[:, at] = torch.from_numpy(features.clip(valid.low[at], valid.high[at]))
            return not self._takes(module, points)

        if not (fails(beyond) or fails(between)) or fails({}):
            return {}, []
        listing = [name for at, name in names.items() if fails({at: between[at]})]
        return {name: limits[at] for at, name in names.items() if fails({at: beyond[at]})}, listing


def _fed(predictor: nn.Module, feed: Any) -> nn.Module:
    fed = copy(predictor)
    fed.feed = feed
    return fed


def _evidence(scores: Tensor, y: Tensor) -> float:
    """The log-likelihood of the labels, given the predictions. It need not be known which output is which class."""
    single = scores[:, 0] > (0.5 if (scores >= 0).all() else 0)
    predicted = scores.argmax(1) if scores.shape[1] > 1 else single.long()
    pairs, alone = (
        part.unique(dim=0, return_counts=True)[1].numpy()
        for part in (torch.stack([predicted, y], 1), predicted)
    )
    return float(xlogy(pairs, pairs).sum() - xlogy(alone, alone).sum())
