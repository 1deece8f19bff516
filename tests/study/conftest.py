import re

import pytest
from ruamel.yaml import YAML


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
def study(tmp_path, monkeypatch):
    """Run a config in this process, in an empty folder. Drawing the report is left to the tests that read it."""
    from robustbench_lm import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("robustbench_lm.runner.output.write_report", lambda *_: None)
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
