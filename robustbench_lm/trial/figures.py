"""An examination as a record: figures for results.csv, columns for examples.csv, pictures for the gallery."""

from dataclasses import asdict
from typing import Any, SupportsFloat

from torch import Tensor

from robustbench_lm.data import Split
from robustbench_lm.evaluation import Examination, Protocol
from robustbench_lm.stats import quantile
from robustbench_lm.store import Record
from robustbench_lm.tables import Row

#: How many examples' witnesses are kept for the gallery.
GALLERY = 12


def figure(metric: str, value: SupportsFloat, **where: Any) -> Row:
    return {"metric": metric, "value": float(value), **where}


def examination_record(found: Examination, protocol: Protocol, sample: Split, index: Tensor) -> Record:
    """`index` gives each example of `sample` its row in the test split."""
    count, figures = len(sample), []
    for norm, grid in protocol.threats.items():
        attacks = {name: distance for (name, of), distance in found.alone.items() if of == norm}
        for eps in grid:
            for name, distance in (*attacks.items(), ("worst_case", found.distance[norm])):
                share = int((distance > eps).sum()) / count
                figures.append(figure("robust_accuracy", share, attack=name, norm=norm, eps=eps, n=count))
            if found.lower:
                share = int((found.lower[norm].double() > eps).sum()) / count
                figures.append(figure("certified_accuracy", share, norm=norm, eps=eps, n=count))
    for norm in protocol.margins:
        figures.append(figure("median_margin", quantile(found.distance[norm], 0.5), norm=norm, n=count))
        figures.append(
            figure("median_margin_estimate", quantile(found.estimate[norm], 0.5), norm=norm, n=count)
        )
        if found.lower:
            figures.append(
                figure("median_margin_lower", quantile(found.lower[norm], 0.5), norm=norm, n=count)
            )
    arrays = {"examples/index": index, "examples/label": sample.y, "examples/prediction": found.prediction}
    arrays |= {f"margin_upper/{norm}": values for norm, values in found.distance.items()}
    # As float64, since the shortest text for a float32 may read back as a larger number.
    arrays |= {f"margin_lower/{norm}": values.double() for norm, values in found.lower.items()}
    arrays |= {f"margin_estimate/{norm}": values for norm, values in found.estimate.items()}
    for norm, witness in found.witness.items():
        distance = found.distance[norm][: len(witness)]
        shown = ((distance > 0) & distance.isfinite()).nonzero()[:, 0]
        gallery = {
            "clean": sample.inputs(shown),
            "witness": witness[shown],
            "index": index[shown],
            "label": sample.y[shown],
            "witness_prediction": found.witness_prediction[norm][shown],
        }
        arrays |= {f"samples/{norm}/{name}": values for name, values in gallery.items() if len(shown)}
    facts: dict[str, Any] = {"figures": figures, "warnings": [asdict(warning) for warning in found.warnings]}
    if found.reduced_batch_size:
        facts["reduced_batch_size"] = found.reduced_batch_size
    return Record(facts, {name: values.cpu().numpy() for name, values in arrays.items()})
