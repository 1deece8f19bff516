import pytest
from report_fixtures import HOSTILE, METHODS, make_run

from robustbench_lm.report import write_report


@pytest.fixture(scope="session")
def full_report(tmp_path_factory):
    """One folder for all the tests that only read, since drawing takes seconds."""
    failed = [("=1+1", 1), *(("a|b", seed) for seed in range(3))]
    run = make_run([*METHODS, *HOSTILE, "long" * 20], failed=failed, shape=(3, 32, 32))
    return write_report(run, tmp_path_factory.mktemp("report"))
