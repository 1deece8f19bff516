"""`eval` takes models as they are shipped, and finds the figure of the network that they were made from."""

import copy
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn

from robustbench_lm import check, evaluate
from robustbench_lm.results.folder import read_run

pytestmark = pytest.mark.filterwarnings("ignore")
MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
"""


@pytest.fixture
def measure(run_bench, without_report, net, sample):
    Path("model.py").write_text(MODEL)
    save_file(net.state_dict(), "float.safetensors")
    np.savez("test.npz", x=sample[0], y=sample[1])

    def measure(model, *options, out="out", suite="fast"):
        result = run_bench(
            "eval", model, "--data=test.npz", "--eps=0.08", "--suite", suite, "--out", out, *options
        )
        assert result.exit_code == 0, result.output
        run = read_run(out)
        return run.results["value"].iloc[1], {warning["sign"] for warning in run.manifest.warnings}

    return measure


@pytest.fixture(scope="module")
def truth(net, sample):
    return evaluate(net, *sample, eps=0.08).robust_accuracy[0]


def export(model, x, path, **options):
    pytest.importorskip("onnx2pytorch")
    options = options or {"dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (x,), path, input_names=["x"], **{"dynamo": False} | options)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2)).softmax(1)


@pytest.mark.parametrize("kind", ["any batch", "one example", "channels last"])
def test_onnx(measure, net, sample, truth, kind):
    if kind == "channels last":
        export(ChannelsLast(net), sample[0][:2].permute(0, 2, 3, 1), "model.onnx")
    else:
        export(net, sample[0][:1], "model.onnx", **{"dynamo": True} if kind == "one example" else {})
    found, signs = measure("model.onnx")
    assert found == pytest.approx(truth, abs=0.01)
    assert signs == ({"probability-output"} if kind == "channels last" else set())


def test_a_float_baseline_gates_its_builds(measure, net, sample, truth):
    quantization = pytest.importorskip("onnxruntime.quantization")
    export(net, sample[0][:2], "model.onnx")
    # With all eight bits, sums saturate on some processors, and the build is another model.
    quantization.quantize_dynamic("model.onnx", "int8.onnx", reduce_range=True)
    measure("model.py:build", "--weights=float.safetensors", out="float")
    found, signs = measure("int8.onnx", "--surrogate=model.py:build", "--surrogate-weights=float.safetensors")
    assert found == pytest.approx(truth, abs=0.021) and not signs
    assert check("float", "out").exit_code == 0

    weaker = copy.deepcopy(net)
    weaker[3].bias.data[3] += 5
    export(weaker, sample[0][:2], "model.onnx")
    measure("model.onnx")
    assert check("float", "out").exit_code == 1


@pytest.mark.parametrize("file", ["model.pt", "model.torchscript"])
def test_torchscript(measure, net, sample, truth, file):
    (torch.jit.script(net) if file == "model.pt" else torch.jit.trace(net, sample[0][:1])).save(file)
    assert measure(file) == (pytest.approx(truth, abs=0.01), set())


def test_a_pickled_estimator_and_a_bare_function(measure, digits):
    fit = LogisticRegression().fit(digits.train.x.flatten(1).numpy(), digits.train.y.numpy())
    joblib.dump(fit, "model.joblib")
    Path("serve.py").write_text("import joblib\nfit = joblib.load('model.joblib')\n")
    for model in ("model.joblib", "serve.py:fit"):
        found, signs = measure(model, "--examples=20", suite="patch-search")
        assert 0 < found < 1 and not signs  # it is solved exactly


def test_a_hugging_face_folder(run_bench, without_report, colours):
    transformers = pytest.importorskip("transformers")
    from PIL import Image

    torch.manual_seed(0)
    sizes = {
        "image_size": 16,
        "patch_size": 8,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
    }
    names = {0: "Red", 1: "blue, navy", 2: "green"}
    net = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, num_hidden_layers=1, id2label=names, initializer_range=1.0)
    ).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.2, 0.5, 0.7])
    net.save_pretrained("vit"), processor.save_pretrained("vit")
    result = run_bench("eval", "hf:vit", "--data", colours(), "--eps=0.01", "--suite=fgsm", "--out=out")
    assert result.exit_code == 0, result.output
    assert "no telling" not in result.output
    examples = read_run("out").examples
    pixels = processor([Image.open(Path("colours", name)) for name in examples["name"]], return_tensors="pt")
    assert examples["prediction"].tolist() == net(**pixels).logits.argmax(1).tolist()
    assert examples["label"].tolist() == [1] * 5 + [2] * 5 + [0] * 5 and examples["prediction"].nunique() > 1


@pytest.mark.parametrize(
    ("model", "library", "extra"),
    [("model.onnx", "onnx2pytorch", "onnx"), ("hf:some/name", "transformers", "hf")],
)
def test_a_missing_library_gets_its_install_command(run_bench, monkeypatch, model, library, extra):
    Path("model.onnx").touch()
    monkeypatch.setitem(sys.modules, library, None)
    result = run_bench("eval", model, "--data=digits", "--eps=0.1")
    assert result.exit_code == 2 and f'pip install ".[{extra}]"' in result.output
