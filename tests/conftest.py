import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "benchmarks"))


@pytest.fixture(scope="session")
def test_data():
    """The folder of real data and published models, which is not part of the project."""
    if "ROBUSTBENCH_LM_TEST_DATA" not in os.environ:
        pytest.skip("ROBUSTBENCH_LM_TEST_DATA is not set")
    return Path(os.environ["ROBUSTBENCH_LM_TEST_DATA"])


@pytest.fixture(scope="session")
def digits():
    from robustbench_lm.data.builtin import digits

    return digits()


@pytest.fixture(scope="session")
def fit(digits):
    """Train any module on the digits with a plain torch loop."""
    import torch

    def fit(make, steps=300):
        torch.manual_seed(0)
        model = make()
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(steps):
            rows = torch.randint(len(digits.train), (64,))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(digits.train.x[rows]), digits.train.y[rows]).backward()
            optimizer.step()
        optimizer.zero_grad()
        return model.eval()

    return fit


@pytest.fixture
def run_bench(tmp_path, monkeypatch):
    """Call the command line in an empty folder."""
    from robustbench_lm.cli import main

    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(main, [str(arg) for arg in args])
