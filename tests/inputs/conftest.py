import numpy as np
import pytest
import torch
from PIL import Image

from robustbench_lm.runner import assessment, output


@pytest.fixture(autouse=True)
def without_report(monkeypatch, request):
    """Drawing takes most of a small run's time, and the tables hold what these tests look at."""
    if "with_report" not in request.fixturenames:
        monkeypatch.setattr(output, "write_report", lambda *_, **__: None)


@pytest.fixture
def with_report():
    return


@pytest.fixture
def assess(tmp_path, monkeypatch):
    """`eval` from Python, in an empty folder, with one cheap attack unless told otherwise."""
    monkeypatch.chdir(tmp_path)

    def assess(model, data, **options):
        cheap = {} if options.get("margins") else {"eps": (0.01,), "suite": ("fgsm",)}
        wanted = assessment.Assessment(model=str(model), data=str(data), **cheap | options)
        return assessment.assess(wanted, command="test", out=tmp_path / "out", device="cpu")

    return assess


@pytest.fixture
def train(tmp_path, monkeypatch):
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
