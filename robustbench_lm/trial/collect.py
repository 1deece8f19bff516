"""From trials' records to the tables of a run folder."""

from dataclasses import dataclass, field

import pandas as pd

from robustbench_lm.runfolder import Manifest, Run, Samples, table
from robustbench_lm.store import Record
from robustbench_lm.tables import Row
from robustbench_lm.threat import NORMS


@dataclass
class Collector:
    results: list[Row] = field(default_factory=list)
    examples: list[pd.DataFrame] = field(default_factory=list)
    history: list[Row] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    warnings: list[Row] = field(default_factory=list)
    failures: list[Row] = field(default_factory=list)

    def add(self, labels: Row, record: Record, *, pictures: bool = False) -> None:
        """Take in one record, of an evaluation or a training, of the trial with these `labels`."""
        facts, arrays = record.facts, record.arrays
        self.results += [labels | figure | {"status": "ok"} for figure in facts["figures"]]
        self.history += [labels | leg for leg in facts.get("history", [])]
        self.warnings += [labels | warning for warning in facts.get("warnings", [])]
        for norm in NORMS:
            if f"margin_upper/{norm}" in arrays:
                columns = record.under("examples/")
                columns |= {name.split("/")[0]: a for name, a in arrays.items() if name.endswith(f"/{norm}")}
                self.examples.append(pd.DataFrame(labels | columns | {"norm": norm}).sort_values("index"))
        if pictures and (shown := record.under("samples/")):
            self.samples.append(Samples(labels, shown))

    def fail(self, labels: Row, reason: str) -> None:
        self.results.append(labels | {"metric": "clean_accuracy", "status": "failed"})
        self.failures.append(labels | {"reason": reason})

    def run(self, manifest: Manifest, tuning: list[Row] | None = None) -> Run:
        return Run(
            manifest.model_copy(update={"warnings": self.warnings, "failures": self.failures}),
            results=table("results", self.results),
            examples=table("examples", pd.concat(self.examples) if self.examples else []),
            history=table("history", self.history),
            tuning=table("tuning", tuning or []),
            samples=self.samples,
        )
