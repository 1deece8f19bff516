"""Copy what a run's page needs into reports/published, and make the page from that copy."""

import argparse
from dataclasses import replace
from pathlib import Path

from robustbench_lm import read_run, write_report
from robustbench_lm.results.folder import Samples, write_run

TABLES = ("results", "summary", "comparisons", "tuning", "history", "examples")


def first_pictures(samples: Samples) -> Samples:
    """Keep one picture of each threat. Their arrays are those named after it, as `l2/clean`."""
    arrays = {name: array[:1] if "/" in name else array for name, array in samples.arrays.items()}
    return replace(samples, arrays=arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    run = read_run(parser.parse_args().run)
    folder = Path(__file__).with_name("published") / run.manifest.name
    write_run(replace(run, samples=[first_pictures(samples) for samples in run.samples]), folder, only=TABLES)
    print(write_report(read_run(folder), folder))


if __name__ == "__main__":
    main()
