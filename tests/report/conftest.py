import pytest
from report_fixtures import hostile_run

from robustbench_lm.report import write_report


@pytest.fixture(scope="session")
def full_report(tmp_path_factory):
    """One folder for all the tests that only read, since drawing takes seconds."""
    return write_report(hostile_run(), tmp_path_factory.mktemp("report"))
