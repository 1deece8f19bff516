"""An ONNX file gives the answers that ONNX Runtime gives, and the gradients and proofs of its source."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.bounds import UnsupportedError, trace
from robustbench_lm.errors import InputError
from robustbench_lm.models.user import load_model

pytest.importorskip("onnx2pytorch")
onnx, skl2onnx = pytest.importorskip("onnx"), pytest.importorskip("skl2onnx")
pytestmark = pytest.mark.filterwarnings("ignore")
ANY_BATCH = {"dynamic_axes": {"x": {0: "batch"}}}


def export(model, x, path="model.onnx", **options):
    torch.onnx.export(model, (x,), path, input_names=["x"], **{"dynamo": False} | options)
    return str(path)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rows, self.head = kind(8, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.rows(x[:, 0])[0][:, -1])


def ending(width):
    return nn.Flatten(), nn.Linear(width, 3)


NETWORKS = {
    "batch norm after ReLU": lambda: nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.BatchNorm2d(2), *ending(72)
    ),
    "layer norm": lambda: nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4), nn.GELU(), *ending(32)),
    "LSTM": lambda: Recurrent(nn.LSTM),
    "GRU": lambda: Recurrent(nn.GRU),
    "scores of 1 x 1 pixels": lambda: nn.Sequential(nn.Conv2d(1, 3, 3), nn.Hardswish(), nn.AvgPool2d(6)),
}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"opset_version": 11, "keep_initializers_as_inputs": True}),
        (torch.float32, {"opset_version": 20, **ANY_BATCH}),
        (torch.float16, {"opset_version": 17}),
    ],
)
def test_the_answers_and_gradients_are_the_sources(tmp_path, network, dtype, options):
    torch.manual_seed(0)
    source, x = NETWORKS[network](), torch.rand(5, 1, 8, 8, requires_grad=True)
    source(x)  # which moves the statistics of batch norm
    copied = copy.deepcopy(source.eval()).to(dtype)
    loaded = load_model(export(copied, x[:2].detach().to(dtype), tmp_path / "model.onnx", **options))
    tolerance = {"atol": 1e-5 if dtype == torch.float32 else 5e-3, "rtol": 0}
    torch.testing.assert_close(loaded.module(x).float(), source(x).flatten(1), **tolerance)
    ours, theirs = (torch.autograd.grad(model(x)[:, 0].sum(), x)[0] for model in (loaded.converted, source))
    torch.testing.assert_close(ours, theirs, **tolerance)


@pytest.fixture
def few(sample, tmp_path):
    x, y = (255 * sample[0][:40]).round().byte(), sample[1][:40]
    np.savez(tmp_path / "test.npz", x=x, y=y)
    return x / 255, y


def figures(run):
    return run.results.groupby("metric")["value"].min()


class Viewed(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(len(x), 64))


def test_a_file_for_one_example_is_certified_as_its_source(assess, net, few):
    expected = evaluate(net, *few, eps=0.05, suite="fgsm", certify=True).certified_accuracy[0]
    run = assess(export(Viewed(*net[1:]), few[0][:1]), "test.npz", eps=(0.05,), certify=True)
    assert 0 < figures(run)["certified_accuracy"] == expected < figures(run)["clean_accuracy"]


def test_float16_is_not_certified_by_its_wider_conversion(assess, net, few):
    run = assess(export(copy.deepcopy(net).half(), few[0][:1].half()), "test.npz", certify=True)
    assert "certified_accuracy" not in figures(run)
    assert any("float16" in warning["message"] for warning in run.manifest.warnings)


@pytest.mark.parametrize("kind", ["dynamic", "static", "static for each channel"])
def test_a_quantised_file_has_the_gradients_of_its_source(tmp_path, kind):
    from onnxruntime import quantization

    torch.manual_seed(0)
    source = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), *ending(36))
    x = torch.rand(32, 1, 8, 8, requires_grad=True)
    paths = export(source, x.detach(), tmp_path / "float.onnx", **ANY_BATCH), str(tmp_path / "int8.onnx")
    if kind == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        batches = SimpleNamespace(get_next=[None, {"x": x.detach().numpy()}].pop)
        quantization.quantize_static(*paths, batches, per_channel="channel" in kind)
    loaded = load_model(paths[1])
    torch.testing.assert_close(loaded.converted(x), source(x), atol=0.01, rtol=0)
    ours, theirs = (torch.autograd.grad(model(x).sum(), x)[0] for model in (loaded.converted, source))
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.95
    with pytest.raises(UnsupportedError, match="it rounds"):
        trace(loaded.module, x[0].detach())


def test_uint8_pixels_with_channels_last(assess, net, few, around):
    model = around(net, before=lambda x: x.permute(0, 3, 1, 2).float() / 255)
    export(model, torch.zeros(2, 8, 8, 1, dtype=torch.uint8), **ANY_BATCH)
    run = assess("model.onnx", "test.npz", eps=(20 / 255,), suite=("fast",))
    assert run.examples["prediction"].tolist() == net(few[0]).argmax(1).tolist()
    expected = evaluate(net, *few, eps=20 / 255, suite="fast").robust_accuracy[0]
    assert figures(run)["robust_accuracy"] == expected and not run.manifest.warnings


def test_a_network_with_a_label_keeps_its_gradients(assess, net, few, around):
    export(around(net, after=lambda z: (z.argmax(1), z.repeat(1, 2).sin(), z)), few[0][:2], **ANY_BATCH)
    run = assess("model.onnx", "test.npz", eps=(0.08,), suite=("fast",))
    expected = evaluate(net, *few, eps=0.08, suite="fast").robust_accuracy[0]
    assert figures(run)["robust_accuracy"] == expected and not run.manifest.warnings


@pytest.mark.parametrize("classes", [[0, 1], ["yes", "No"], [10, -1, 3]])
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (SVC(), None),
        (SVC(decision_function_shape="ovo"), {"zipmap": False}),
        (LinearSVC(), None),
        (LogisticRegression(), {"zipmap": "columns"}),
        (RandomForestClassifier(4, random_state=0), None),
        (
            make_pipeline(StandardScaler(), MLPClassifier(4, max_iter=20, random_state=0)),
            {"zipmap": "columns"},
        ),
    ],
)
def test_the_label_decides(tmp_path, estimator, options, classes):
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    estimator.fit(x, np.array(classes)[x[:, : len(classes)].argmax(1)])
    onnx.save(skl2onnx.to_onnx(estimator, x[:1], options=options), tmp_path / "model.onnx")
    model = load_model(str(tmp_path / "model.onnx"))
    names = [model.input_spec.outputs[number][0] for number in model.module(torch.tensor(x)).argmax(1)]
    assert names == list(map(str, estimator.predict(x)))
    if isinstance(estimator, SVC) and len(classes) == 2:  # its scores guide the attacks the right way
        scores = model.module.owner.decision_function(x)
        np.testing.assert_allclose(scores[:, 1], estimator.decision_function(x), atol=1e-4)


def test_one_input_for_each_column(assess):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "monthly charge": random.normal(size=40),
            "month": random.integers(1, 13, 40),
            "land": random.choice(["USA", "Uganda", "aa", "AA"], 40),
        }
    )
    y = np.where(table["monthly charge"] + (table["land"] == "AA") + table["month"] % 2 > 0.7, "yes", "no")
    encoder = OneHotEncoder()
    columns = [(StandardScaler(), ["monthly charge"]), (encoder, ["month"]), (encoder, ["land"])]
    pipeline = make_pipeline(make_column_transformer(*columns), LogisticRegression()).fit(table, y)
    onnx.save(skl2onnx.to_onnx(pipeline, table[:1]), "model.onnx")
    table.assign(label=y)[["land", "label", "month", "monthly charge"]].to_csv("test.csv", index=False)
    predicted = assess("model.onnx", "test.csv", eps=(0.3,), suite=("fast",)).examples["prediction"]
    assert load_model("model.onnx").module.owner.categories_[2] == ("AA", "USA", "Uganda", "aa")
    assert pipeline.classes_[predicted].tolist() == pipeline.predict(table).tolist()


@pytest.mark.parametrize("external", [False, True])
def test_the_limit_on_size_is_checked_before_reading(tmp_path, external):
    path = Path(export(nn.Linear(2, 2), torch.zeros(1, 2), tmp_path / "model.onnx"))
    if external:
        onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
        assert load_model(str(path)).converted
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].dims[:] = [30_000, 25_000]
        path.write_bytes(model.SerializeToString())
    else:
        with path.open("ab") as file:
            file.truncate(3 * 10**9)  # sparse
    with pytest.raises(InputError, match=r"takes 3\.00 GB, and the limit for ONNX is 2 GB"):
        load_model(str(path))
