"""Two models have one fingerprint only if they are the same, wherever their code and values are."""

import importlib
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from robustbench_lm.loading.options import EvalOptions
from robustbench_lm.study.one_model import _Evaluation

X = np.random.default_rng(0).random((20, 4), dtype="f")
NET = """
import functools, os, torch
{top}
class Net(torch.nn.Module):
    {member}
    def forward(self, x):
        {step}
        return torch.where(x[:, :2] > 5, x[:, :2] * scale, x[:, :2])
"""


class Scaled(nn.Module):
    """Its `scale` acts on no input of the data."""

    def __init__(self, scale, as_buffer=False):
        super().__init__()
        self.inner = nn.Identity()
        self.register_buffer("scale", torch.tensor(scale), False) if as_buffer else setattr(
            self, "scale", scale
        )

    def forward(self, x):
        return torch.where(x[:, :2] > 5, x[:, :2] * self.scale, x[:, :2])


@pytest.fixture
def identity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=X[:, :2].argmax(1))
    return lambda model, **options: (
        _Evaluation(EvalOptions(model=model, data="data.npz", eps=(0.1,), **options), "cpu").trial.identity
    )


def tells_apart(fingerprint):
    first, other, again = map(fingerprint, (1.0, 2.0, 1.0))
    return first and other and first == again != other


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", lambda scale: torch.jit.script(Scaled(scale)).save("a.pt")),
        ("a.pt", lambda scale: torch.jit.script(Scaled(scale, True)).save("a.pt")),
        (
            "a.pt2",
            lambda scale: torch.export.save(
                torch.export.export(Scaled(scale, True), (torch.zeros(2, 4),)), "a.pt2"
            ),
        ),
        (
            "a.pkl",
            lambda scale: joblib.dump(
                make_pipeline(StandardScaler(), LogisticRegression(C=scale)).fit(X, X[:, 0] > 0.5), "a.pkl"
            ),
        ),
        (
            "a.pkl",
            lambda scale: joblib.dump(
                RandomForestClassifier(2, random_state=int(scale)).fit(X, X[:, 0] > 0.5), "a.pkl"
            ),
        ),
    ],
)
def test_files_that_differ_in_one_value(identity, name, save):
    def fingerprint(scale):
        with warnings.catch_warnings(action="ignore"):
            save(scale)
        return identity(name)

    assert tells_apart(fingerprint)


@pytest.mark.parametrize(
    "code",
    [
        {"step": "scale = VALUE"},
        {"step": "scale = 1\n        if x.max() > 5: from .other import scale"},
        {"top": "scale = float(os.environ['SCALE'])"},
        {"top": "import shipped.settings", "step": "scale = shipped.settings.ALL['scale']"},
        {"member": "scale = float(os.environ['SCALE'])", "step": "scale = self.scale"},
        {"step": "scale = float(os.getenv('SCALE'))"},
        {"step": "scale = float(np.memmap('scale.bin', 'f')[0])", "top": "import numpy as np"},
        {"step": "scale = torch.jit.load('scale.pt').scale"},
    ],
)
def test_a_package_that_changes_under_one_version(identity, tmp_path, monkeypatch, code):
    (package := tmp_path / "site-packages" / "shipped").mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = NET.format(**{"top": "", "member": "", "step": "pass"} | code)

    def fingerprint(scale):
        (package / "__init__.py").write_text(source.replace("VALUE", str(scale)))
        (package / "other.py").write_text(f"scale = {scale if '.other' in source else 0}")
        (package / "settings.py").write_text("import os\nALL = {'scale': float(os.environ['SCALE'])}")
        monkeypatch.setenv("SCALE", str(scale))
        np.float32([scale]).tofile("scale.bin")
        with warnings.catch_warnings(action="ignore"):
            if not Path(saved := f"{scale}.pt").exists():
                torch.jit.script(Scaled(scale)).save(saved)
            Path("scale.pt").write_bytes(Path(saved).read_bytes())
            importlib.invalidate_caches()
            try:
                return identity("shipped:Net")
            finally:
                for name in [name for name in sys.modules if name.startswith("shipped")]:
                    del sys.modules[name]

    assert tells_apart(fingerprint)


def test_preprocessing_is_a_part_of_the_model(identity):
    Path("net.py").write_text(NET.format(top="scale = 1", member="", step="pass"))
    assert tells_apart(lambda value: identity("net.py:Net", mean=(value,)))
    assert tells_apart(lambda value: identity("net.py:Net", std=(value,)))
    np.savez("data.npz", x=X, y=X[:, 0] > 0.5)
    joblib.dump(LogisticRegression().fit(X, X[:, 0] > 0.5), "a.pkl")
    assert tells_apart(lambda value: identity("a.pkl", threshold=value / 3))


@pytest.mark.parametrize("step", ["scale = next(scales)", "scale = 1 + os.system('true')"])
def test_a_model_without_a_fingerprint_has_no_entry_and_is_never_served_from_the_store(
    identity, assess, step
):
    Path("net.py").write_text(NET.format(top="scales = (1 for _ in iter(int, 1))", member="", step=step))
    assert [assess("net.py:Net", "data.npz").manifest.models for _ in range(2)] == [{}, {}]
    assert len(list(Path("reports/.store/evaluations").iterdir())) == 2
