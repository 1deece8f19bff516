import argparse
import io
import sys
import types
from datetime import datetime
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.errors import InputError
from robustbench_lm.models import forward_with_features, head_of
from robustbench_lm.models.user import load_model
from robustbench_lm.models.weights import load_weights, read_weights, under_key


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).eval()


def prefixed(prefix, seed=1):
    return {prefix + name: tensor for name, tensor in net(seed).state_dict().items()}


def loaded(path, key=None):
    model = net(0)
    load_weights(model, under_key(read_weights(path), key))
    return model.state_dict()


@pytest.fixture
def attribute_dict(monkeypatch):
    """The class in which Lightning saves hyperparameters, importable only while a test saves one."""
    module = types.ModuleType("lightning_fabric")
    module.AttributeDict = type("AttributeDict", (dict,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module.AttributeDict


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model._orig_mod."])
def test_wrappers_prefixes_are_seen_through(tmp_path, prefix):
    torch.save(prefixed(prefix), tmp_path / "w.pt")
    torch.save(
        {"epoch": 3, "model": prefixed(prefix)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False
    )
    save_file(prefixed(prefix), tmp_path / "w.safetensors")
    for path in tmp_path.iterdir():
        torch.testing.assert_close(loaded(path), net(1).state_dict())


def test_a_lightning_checkpoint_loads_without_lightning(tmp_path, attribute_dict):
    checkpoint = {
        "state_dict": prefixed("model.") | {"criterion.weight": torch.ones(3)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.zeros(8, 4)}}}],
        "hyper_parameters": attribute_dict(data=Path("data"), args=argparse.Namespace(lr=0.1)),
        "best": np.float64(0.9),
        "confusion": np.eye(3),
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    del sys.modules["lightning_fabric"]
    torch.testing.assert_close(loaded(tmp_path / "last.ckpt"), net(1).state_dict())
    sys.modules["lightning_fabric"] = None


def test_tensors_that_are_left_over_are_mentioned():
    (note,) = load_weights(net(0), prefixed("net.") | {"mean": torch.ones(4)})
    assert "under 'net'" in note and "such as mean" in note
    assert load_weights(net(0), prefixed("module.")) == ()


def test_two_sets_of_weights_are_not_chosen_between(tmp_path):
    torch.save({"model": prefixed(""), "ema": prefixed("", 2)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="under ema and model; choose with --weights-key"):
        loaded(tmp_path / "w.pt")
    torch.testing.assert_close(loaded(tmp_path / "w.pt", "ema"), net(2).state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({name: w for name, w in prefixed("").items() if name != "3.bias"}, 'Missing.*"3.bias"'),
        (prefixed("") | {"4.weight": torch.ones(1)}, 'Unexpected.*"4.weight"'),
        (prefixed("") | {"3.bias": torch.ones(5)}, "size mismatch for 3.bias"),
        (net(1), r"pickled objects \(torch.nn.* torch.save\(model.state_dict"),
        ([1, 2], "no state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "w.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, zipped):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    content = {"state_dict": prefixed(""), "extra": Toucher()}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(
        InputError, match="pickled objects" if zipped else "not a safetensors file or a state dict"
    ):
        read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


class Viewing(nn.Module):
    """Its export has the batch size written into the graph."""

    def __init__(self, outputs, ending):
        super().__init__()
        self.hidden, self.head, self.ending = nn.Linear(4, 8), nn.Linear(8, outputs), ending

    def forward(self, x):
        return self.ending(5 * self.head(self.hidden(x.view(x.shape[0], -1) - 0.5).relu()))


@pytest.mark.parametrize(
    ("make", "batch", "dynamic"),
    [
        (lambda: net(1), 1, False),
        (lambda: net(1), 2, True),
        (lambda: Viewing(3, nn.Softmax(1)), 8, False),
        (lambda: Viewing(1, nn.Sigmoid()), 3, False),
    ],
)
def test_an_export_scores_as_its_source_does(tmp_path, make, batch, dynamic):
    torch.manual_seed(3)
    source, x = make().eval(), torch.rand(21, 4)
    with torch.no_grad():  # so that the boundaries run through the inputs
        logits = forward_with_features(source, x)[1] @ head_of(source).weight.T
        head_of(source).bias.copy_(-logits.mean(0))
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    torch.export.save(torch.export.export(source, (x[:batch],), dynamic_shapes=shapes), tmp_path / "m.pt2")
    model = load_model(str(tmp_path / "m.pt2")).module.train().eval()
    for count in (1, 21):
        torch.testing.assert_close(model(x[:count]), source(x[:count]))
    out = source(x)
    y = out.argmax(1) if out.shape[1] > 1 else (out[:, 0] > 0.5).long()
    ours, theirs = (evaluate(m, x, y, eps=[0.05, 0.3, 0.6], suite="race") for m in (model, source))
    assert ours.correct.all() and ours.robust.equal(theirs.robust) and not ours.robust.all()
    assert ours.warnings == theirs.warnings


def test_bad_exports(tmp_path):
    torch.export.save(torch.export.export(net(1).train(), (torch.rand(2, 4),)), tmp_path / "m.pt2")
    with pytest.raises(InputError, match="exported in training mode"):
        load_model(str(tmp_path / "m.pt2"))
    torch.save(prefixed(""), tmp_path / "m.pt2")
    with pytest.raises(InputError, match=r"not a model that torch\.export\.save wrote"):
        load_model(str(tmp_path / "m.pt2"))


def test_weights_alone_ask_for_the_architecture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": torch.ones(1)}, "best.pt")
    with pytest.raises(InputError, match=r"model\.py:build --weights best\.pt"):
        load_model("best.pt")


@pytest.mark.parametrize(
    "extra", [torch.__version__, np.float64(0.9), np.int64(3), np.arange(3), datetime(2020, 1, 1)]
)
def test_what_trainers_save_beside_the_weights(tmp_path, extra):
    torch.save({"model": {"weight": torch.ones(2)}, "extra": extra}, tmp_path / "last.pt")
    assert list(read_weights(tmp_path / "last.pt")) == ["model.weight"]


def test_an_export_from_a_gpu_loads_on_a_cpu(tmp_path):
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.arange(3, device=x.device)

    net, x, saved = Net(4, 3), torch.rand(2, 4), io.BytesIO()
    with patch("torch.serialization.location_tag", lambda _: "cuda:0"):
        torch.export.save(torch.export.export(net, (x,)), saved)
    with ZipFile(saved) as source, ZipFile(tmp_path / "gpu.pt2", "w") as target:
        contents = {name: source.read(name) for name in source.namelist()}
        assert sum(b'{"type": "cpu", "index": null}' in content for content in contents.values()) >= 2
        for name, content in contents.items():
            target.writestr(name, content.replace(b'"cpu", "index": null', b'"cuda", "index": 0'))
    assert load_model(str(tmp_path / "gpu.pt2")).module(x).allclose(net(x))
