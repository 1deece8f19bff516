"""Fixtures that the tests of several packages share."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from ruamel.yaml import YAML
from torch import nn

from robustbench_lm.loading.options import EvalOptions
from robustbench_lm.study import publish
from robustbench_lm.study.one_model import run_eval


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


@pytest.fixture(scope="session")
def net(fit):
    """An honestly trained ReLU net for the digits."""
    return fit(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10)))


@pytest.fixture(scope="session")
def sample(digits):
    rows = digits.test.sample(200)
    return digits.test.inputs(rows), digits.test.y[rows]


class Around(nn.Module):
    def __init__(self, inner, before, after):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


@pytest.fixture(scope="session")
def around():
    """Put functions before and after a model."""
    return lambda inner, before=lambda x: x, after=lambda z: z: Around(inner, before, after)


@pytest.fixture
def without_report(monkeypatch, request):
    """Drawing takes most of a small run's time, and the tables hold what these tests look at."""
    if "with_report" not in request.fixturenames:
        monkeypatch.setattr(publish, "write_report", lambda *_, **__: None)


@pytest.fixture
def with_report():
    return


@pytest.fixture
def assess(tmp_path, monkeypatch, without_report):
    """`eval` from Python, in an empty folder, with one cheap attack unless told otherwise."""
    monkeypatch.chdir(tmp_path)

    def assess(model, data, **options):
        cheap = {} if options.get("margins") else {"eps": (0.01,), "suite": ("fgsm",)}
        wanted = EvalOptions(model=str(model), data=str(data), **cheap | options)
        return run_eval(wanted, command="test", out=tmp_path / "out", device="cpu")

    return assess


@pytest.fixture
def train(tmp_path, monkeypatch, without_report):
    """`run` with one cheap method. Gives the run and its checkpoint."""
    from robustbench_lm import run

    monkeypatch.chdir(tmp_path)

    def train(dataset, **keys):
        evaluate = {"suite": "fgsm", "threats": {"linf": 0.05}, "margins": [], "transfer": False}
        config = {"dataset": dataset, "methods": ["cross-entropy"], "seeds": 0, "evaluate": evaluate}
        found = run(
            config | {"train": {"steps": 60, "lr": 0.01}} | keys, out="trained", workers=1, device="cpu"
        )
        assert found.manifest.failures == []
        return found, next((tmp_path / "trained" / "checkpoints").glob("*.safetensors"))

    return train


@pytest.fixture
def linear_file(tmp_path):
    """Write a model file for a linear map of the flattened input."""

    def write(weight, bias=None):
        weight = torch.as_tensor(weight, dtype=torch.float32)
        bias = torch.zeros(len(weight)) if bias is None else torch.as_tensor(bias, dtype=torch.float32)
        (tmp_path / "model.py").write_text(
            "import torch\n\n"
            "def build():\n"
            f"    layer = torch.nn.Linear({weight.shape[1]}, {len(weight)})\n"
            f"    layer.weight.data = torch.tensor({weight.tolist()})\n"
            f"    layer.bias.data = torch.tensor({bias.tolist()})\n"
            "    return torch.nn.Sequential(torch.nn.Flatten(), layer)\n"
        )
        return f"{tmp_path / 'model.py'}:build"

    return write


@pytest.fixture
def colours(tmp_path):
    """Write a folder whose classes are noisy red, green and blue pictures of 8 x 8 pixels."""

    def write(folder="colours", count=5, names=("red", "green", "blue")):
        random = np.random.default_rng(len(folder))
        for channel, name in enumerate(names):
            (tmp_path / folder / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 60, (8, 8, 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(tmp_path / folder / name / f"{number}.png")
        return tmp_path / folder

    return write


@pytest.fixture
def colour_model(linear_file):
    """Its outputs are the mean red, green and blue."""
    return linear_file(torch.eye(3).repeat_interleave(64, dim=1) / 64)


@pytest.fixture
def tiny():
    """A study that takes about a second."""
    return {
        "name": "tiny",
        "dataset": "digits",
        "model": {"name": "mlp", "width": 16, "depth": 1},
        "train": {"steps": 40, "lr": 0.02},
        "methods": {"plain": {"loss": "cross-entropy"}, "angular": {"loss": "l-softmax", "m": 2}},
        "seeds": [0, 1],
        "evaluate": {
            "suite": "fgsm",
            "threats": {"linf": [0.1]},
            "margins": [],
            "examples": 30,
            "measures": [],
        },
    }


@pytest.fixture
def study(tmp_path, monkeypatch, without_report):
    """Run a config in this process, in an empty folder. Drawing the report is left to the tests that read it."""
    from robustbench_lm import run

    monkeypatch.chdir(tmp_path)
    return lambda config, **options: run(config, workers=1, device="cpu", **options)


@pytest.fixture
def write_named_blocks(tmp_path):
    """Writes every code block of a page that starts with a comment naming its file."""

    def write(page):
        for name, code in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            (tmp_path / name).write_text(code)

    return write


@pytest.fixture
def saved(tmp_path):
    def save(config, name="study.yaml"):
        YAML().dump(config, tmp_path / name)
        return name

    return save
