"""Copy what a run's page needs into reports/published, and make the page from that copy."""

import argparse
from dataclasses import replace
from pathlib import Path

from robustbench_lm import read_run, write_report
from robustbench_lm.report.plots.gallery import AMONG_OTHERS
from robustbench_lm.results.folder import Samples, write_run

TABLES = ("results", "summary", "comparisons", "tuning", "history", "examples")


def shown_only(samples: Samples) -> Samples:
    """Keep as many pictures as the page shows. Their arrays are those named after a norm, as `l2/clean`."""
    count, _ = AMONG_OTHERS
    arrays = {name: array[:count] if "/" in name else array for name, array in samples.arrays.items()}
    return replace(samples, arrays=arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    run = read_run(parser.parse_args().run)
    folder = Path(__file__).with_name("published") / run.manifest.name
    write_run(replace(run, samples=[shown_only(samples) for samples in run.samples]), folder, only=TABLES)
    print(write_report(read_run(folder), folder))


if __name__ == "__main__":
    main()
