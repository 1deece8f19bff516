"""The attacks' results as a record: its rows of results, and its arrays by example."""

from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean
from typing import Any

from torch import Tensor

from robustbench_lm.data import Split
from robustbench_lm.evaluation import Protocol, Results
from robustbench_lm.results.schema import Row, metric_row
from robustbench_lm.results.trials import WORST_CASE
from robustbench_lm.stats import quantile
from robustbench_lm.store import Record


def attack_record(found: Results, protocol: Protocol, sample: Split, index: Tensor) -> Record:
    """`index` gives each example of `sample` its row in the test split. The arrays' names are a stored format."""
    rows = [metric_row("clean_accuracy", found.clean_accuracy, n=found.clean_count)]
    if found.single_draw_accuracy is not None:
        rows.append(metric_row("single_draw_accuracy", found.single_draw_accuracy, n=found.clean_count))
    rows += [row | {"n": len(sample)} for row in _rows(found, protocol)]
    arrays = {"examples/index": index, "examples/label": sample.y, "examples/prediction": found.prediction}
    arrays |= {f"margin_upper/{name}": values for name, values in found.distance.items()}
    # As float64, since the shortest text for a float32 may read back as a larger number.
    arrays |= {f"margin_lower/{norm}": values.double() for norm, values in found.lower.items()}
    arrays |= {f"margin_estimate/{norm}": values for norm, values in found.estimate.items()}
    arrays |= {f"adversarial_prediction/{name}": c for name, c in found.adversarial_prediction.items()}
    for name, shown in found.kept.items():
        if len(shown):
            gallery = {
                "clean": sample.inputs(shown),
                "witness": found.adversarial[name],
                "index": index[shown],
                "label": sample.y[shown],
                "witness_prediction": found.adversarial_prediction[name][shown],
            }
            arrays |= {f"samples/{name}/{part}": values for part, values in gallery.items()}
    metadata: dict[str, Any] = {"figures": rows, "warnings": [asdict(warning) for warning in found.warnings]}
    metadata["attacks_run"] = found.attacks_run
    if found.reduced_batch_size:
        metadata["reduced_batch_size"] = found.reduced_batch_size
    if found.tally and found.tally.extended:
        metadata["extended"] = True
    return Record(metadata, {name: values.cpu().numpy() for name, values in arrays.items()})


def _rows(found: Results, protocol: Protocol) -> Iterator[Row]:
    for name, levels in protocol.threats.items():
        members = protocol.members(name) or (name,)
        attacks = {attack: distance for (attack, of), distance in found.alone.items() if of == name}
        for level in levels:
            at = {"threat": name, "eps": level}
            for attack, distance in attacks.items():
                yield metric_row("robust_accuracy", _share(distance > level), attack=attack, **at)
            worst = fmean(_share(found.distance[member] > level) for member in members)
            yield metric_row("robust_accuracy", worst, attack=WORST_CASE, **at)
            if name in found.lower:
                yield metric_row("certified_accuracy", _share(found.lower[name].double() > level), **at)
            if all((member, level) in found.at_level for member in members):
                yield metric_row(
                    "corrupted_accuracy", fmean(_share(found.at_level[m, level]) for m in members), **at
                )
    for norm in protocol.margins:
        yield metric_row("median_margin", quantile(found.distance[norm], 0.5), threat=norm)
        yield metric_row("median_margin_estimate", quantile(found.estimate[norm], 0.5), threat=norm)
        if found.lower:
            yield metric_row("median_margin_lower", quantile(found.lower[norm], 0.5), threat=norm)
    if found.abstained is not None:
        yield metric_row("abstention_rate", _share(found.abstained))


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)
