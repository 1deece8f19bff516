import pytest
import torch
from engines_study import Study

from robustbench_lm.runner import output


@pytest.fixture(scope="module", autouse=True)
def without_reports():
    """Drawing a report takes longer than the whole study, and has tests of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "write_report", lambda run, folder: None)
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """On tiny tensors, threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def study(tmp_path):
    made = Study.create(tmp_path)
    yield made
    made.release()


@pytest.fixture(scope="module")
def reference(tmp_path_factory, without_reports):
    """results.csv from one undisturbed worker."""
    made = Study.create(tmp_path_factory.mktemp("reference"))
    assert not made.run(workers=1).manifest.failures
    return made.results()
