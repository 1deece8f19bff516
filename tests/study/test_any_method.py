"""Plug-in losses with hooks, a model for one method, and the records of what a training did to its labels."""

import textwrap
from pathlib import Path

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import robustbench_lm as rb
from robustbench_lm.config import load_config
from robustbench_lm.study import publish
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.study.plan import make_plan

METHODS = Path(__file__).parents[1] / "helpers/published_methods.py"
PLUG_INS = ["my-centre", "my-co-teaching", "my-cosface", "my-averaging", "my-elr", "my-moving-average"]
HEADER = """
import copy, torch, torch.nn.functional as F
from torch import nn
from robustbench_lm import register
from robustbench_lm.models import forward_with_features

class Plain(nn.Module):
    def forward(self, model, x, y):
        return F.cross_entropy(model(x), y, reduction="none")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    methods = {"plain": "cross-entropy", "linear": {"loss": "gce", "model": "linear"}}
    config = {
        "plugins": [str(METHODS)],
        "dataset": "digits",
        "model": {"name": "mlp", "width": 32},
        "train": {"steps": 44, "lr": 0.02},
        "methods": methods | {name: {"regimes": False} for name in PLUG_INS},
        "regimes": {"label_noise": 0.4, "imbalance": 10},
        "seeds": [0, 1],
        "evaluate": {
            "threats": {},
            "margins": [],
            "examples": 20,
            "transfer": False,
            "measures": ["features", "layer-margins"],
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publish, "write_report", lambda *_: None)
        rb.run(config, out=folder / "run", store=folder / "store", workers=1, device="cpu")
    return rb.read_run(folder / "run")


def value(run, metric, query):
    return run.results.query(f"metric == '{metric}' and seed == 0 and {query}").value.item()


@pytest.mark.parametrize("method", PLUG_INS)
def test_a_published_method_learns_and_its_checkpoint_is_the_model_that_was_scored(run, method, digits):
    assert run.manifest.failures == []
    accuracy = (run.model(method)(digits.test.x).argmax(1) == digits.test.y).double().mean().item()
    assert 0.8 < accuracy == value(run, "clean_accuracy", f"method == '{method}'")
    assert run.history.query(f"method == '{method}'").train_accuracy.iloc[-1] > 0.8
    assert (run.training_examples.query(f"method == '{method}'").mean_margin > 0).mean() > 0.5


def test_no_angle_is_measured_to_a_head_that_is_not_used(run):
    assert set(run.results.query("metric == 'angular_margin'").method) == set(run.manifest.methods) - {
        "my-cosface"
    }


def test_a_change_to_the_studys_model_is_named(study, tiny):
    tiny["methods"]["angular"]["model"] = {"activation": "gelu"}
    assert study(tiny).manifest.remarks == {"angular": ["trains its own model, mlp with activation=gelu"]}


def test_a_baseline_that_was_stored_by_another_kind_of_machine_is_named(study, tiny, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr("robustbench_lm.study.train.device_name", lambda device: "an accelerator")
        other.setattr("robustbench_lm.training.loop.chosen_precision", lambda *_: "bfloat16")
        assert study(tiny | {"methods": {"plain": tiny["methods"]["plain"]}}).manifest.remarks == {}
    device, precision = study(tiny).manifest.remarks["angular"]
    assert device.startswith("was trained on CPU") and device.endswith("and the baseline on an accelerator")
    assert precision == "was trained in float32, and the baseline in bfloat16"


def test_a_method_with_its_own_model_gets_a_verdict_and_the_reader_is_told(run):
    assert sum(weight.numel() for weight in run.model("linear", seed=1, label_noise=0.4).parameters()) == 650
    assert (
        run.comparisons.query("method == 'linear' and metric == 'clean_accuracy'").seeds.tolist() == [2] * 3
    )
    assert set(run.results.query("architecture == 'linear'").method) == {"linear"}
    assert run.manifest.remarks == {
        "linear": ["trains its own model, linear"],
        "my-co-teaching": ["is told the true noise rate of each condition"],
    }
    with pytest.raises(rb.InputError, match=r"unknown label_noise 0\.5\..*Choices: 0\.0, 0\.4"):
        run.model("plain", label_noise=0.5)


def test_the_training_examples_give_the_auc_and_the_history_shows_what_is_fitted(run, digits):
    query = "method == 'plain' and label_noise == 0.4"
    rows = run.training_examples.query(f"{query} and seed == 0")
    wrong = (rows.label != rows.given_label).to_numpy(bool)
    assert rows.label.tolist() == digits.train.y[rows["index"].to_numpy(int)].tolist() and wrong.sum() == 460
    assert (
        0.9 < value(run, "wrong_label_auc", query) == pytest.approx(roc_auc_score(wrong, -rows.mean_margin))
    )
    last = run.history.query(f"{query} and seed == 0").iloc[-1]
    assert last.wrong_label_accuracy == pytest.approx(value(run, "memorised_noise", query), abs=0.05)
    assert last.wrong_label_accuracy < 0.2 < 0.7 < min(last.right_label_accuracy, last.wrong_label_corrected)
    assert set(run.results.query("metric == 'wrong_label_auc'").label_noise) == {0.4}


def test_imbalance_is_named_counted_and_judged_by_balanced_accuracy(run, digits):
    query = "method == 'plain' and noise_type == 'imbalance:10'"
    rows = run.training_examples.query(f"{query} and seed == 0")
    assert set(rows.train_size) == {len(rows)} and rows.label.value_counts()[[0, 9]].tolist() == [142, 14]
    predicted = run.model(noise_type="imbalance:10")(digits.test.x).argmax(1)
    assert value(run, "balanced_accuracy", query) == pytest.approx(
        balanced_accuracy_score(digits.test.y, predicted)
    )
    assert "balanced_accuracy" in set(run.comparisons.metric) & set(run.pairwise.metric)


@pytest.fixture
def with_plug_in(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(code, **keys):
        (tmp_path / "mine.py").write_text(HEADER + textwrap.dedent(code))
        tiny["evaluate"] |= {"transfer": False} | keys.pop("evaluate", {})
        return tiny | {"plugins": "mine.py", "methods": ["mine"], "seeds": 0} | keys

    return write


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ("def finish(self, model): pass", "finish must return the model to be scored, not NoneType"),
        ("def finish(self, model): return model.state_dict()", "not OrderedDict"),
        ("def finish(self, model): return model.net", "without its input normalisation"),
        ("def finish(self, model): return copy.deepcopy(model.net)", "without its input normalisation"),
        (
            "def finish(self, model): return nn.Sequential(model, nn.Linear(10, 3))",
            r"must give logits \(4, 10\)",
        ),
        ("def finish(self, model): return nn.Linear(16, 10)", "fails on the inputs"),
        ("def finish(self): pass", r"finish must take \(model\)"),
        ("def prepare(self, model, *, example): pass", "unknown argument 'example'. Did you mean 'examples'"),
        ("def prepare(self, model): return nn.Sequential(model, nn.Tanh())", "only finish can do"),
        ("after_step = 3", "must be a function or a module, not int"),
        ("def forward(self, model, x, y): return model(x).mean()", "one value per example"),
        ("def forward(self, model, x, y): return model(x).detach()[:, 0]", "no gradient"),
        (
            "def finish(self, model): "
            "scale = model.std.item(); model.register_forward_hook(lambda m, x, z: z / scale); return model",
            "cannot be saved",
        ),
    ],
)
def test_a_wrong_hook_is_an_error_before_any_training(with_plug_in, member, message):
    with pytest.raises(rb.InputError, match=message):
        dry_run(with_plug_in(f'@register.loss("mine")\nclass Mine(Plain):\n    {member}'))


def test_weights_and_a_head_that_are_never_trained_get_a_remark(with_plug_in, study):
    code = """
    @register.loss("mine")
    def mine():
        head = nn.Linear(16, 10)
        return lambda model, x, y: F.cross_entropy(head(forward_with_features(model, x)[1]), y, reduction="none")
    """
    first, second = study(with_plug_in(code)).manifest.remarks["mine"]
    assert "are never trained" in first and "never trains the model's head" in second


def test_a_plug_in_keeps_a_name_and_a_setting_that_are_now_ours(with_plug_in, monkeypatch):
    monkeypatch.setitem(rb.registry._components, "loss", rb.registry.components("loss"))
    code = '@register.loss("gce")\ndef mine(*, model: str):\n    return Plain()'
    (group,) = make_plan(load_config(with_plug_in(code, methods={"gce": {"model": "teacher"}}))).groups
    assert (group.trainings[0].loss.settings, group.trainings[0].model.name) == ({"model": "teacher"}, "mlp")


PARTS = """
@register.regime("dark")
def dark(*, below: float, to: int = 0):
    return lambda x, y: y.masked_fill(x.mean((1, 2, 3)) < below, to)

@register.metric("confidence", better="lower")
def confidence(*, power: int = 1):
    return lambda model, x: model(x).softmax(1).amax(1) ** power

@register.regime("broken")
def broken(*, how: str):
    return lambda y: {"float": y / 2, "short": y[1:], "beyond": y + 1, "nothing": None}[how]

@register.metric("table")
def table():
    return lambda logits: logits

@register.metric("clean_accuracy")
def clash():
    return lambda y: 1
"""


def test_a_plug_in_regime_and_metric(with_plug_in, study, digits):
    keys = {"methods": ["hinge", "gce"], "regimes": {"dark": [0.27, {"below": 0.27, "to": -1}]}}
    found = study(with_plug_in(PARTS, **keys, evaluate={"metrics": {"name": "confidence", "power": 2}}))
    dark = digits.train.x.mean((1, 2, 3)) < 0.27
    cells = found.results[["noise_type", "label_noise", "train_size"]].drop_duplicates().to_numpy().tolist()
    assert cells[1:] == [
        ["dark:below=0.27", int((dark & (digits.train.y != 0)).sum()) / 1438, 1438],
        ["dark:below=0.27,to=-1", 0, int((~dark).sum())],
    ]
    expected = found.model()(digits.test.x).softmax(1).amax(1).square().mean().item()
    assert value(found, "confidence", "method == 'hinge' and noise_type == 'none'") == pytest.approx(expected)
    assert found.manifest.directions == {"confidence": -1}
    assert dry_run(found.manifest.config).stages["evaluation"] == (6, 6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"regimes": {"imbalance": 500}}, "imbalance:500 leaves no example of the class '9'"),
        ({"regimes": {"imbalance": 50, "train_size": 100, "cross": True}}, "no example.*training set of 100"),
        ({"regimes": {"imbalance": 130}, "validation": {"examples": 300}}, "less its validation part"),
        ({"regimes": {"imbalance": 0.1}}, "regimes.imbalance: should be greater than or equal to 1"),
        ({"regimes": {"imbalanse": 10}}, "Did you mean 'imbalance'"),
        ({"regimes": {"instance_noise": 1.2}}, "instance_noise"),
        ({"regimes": {"transition_noise": {"path": "absent.csv"}}}, "absent.csv: No such file"),
        ({"regimes": {"transition": {"matrix": torch.eye(10).tolist()}}}, "changes none"),
        ({"regimes": {"broken": "float"}}, "a whole number for each of the 1,438 labels"),
        ({"regimes": {"broken": "short"}}, r"of shape \(1437,\)"),
        ({"regimes": {"broken": "beyond"}}, "the label 10 is not from 0 to 9"),
        ({"regimes": {"broken": "nothing"}}, "must be an array of numbers, not None"),
        ({"evaluate": {"metrics": "table"}}, "a number or one for each example"),
        ({"evaluate": {"metrics": "clean_accuracy"}}, "choose another"),
        ({"methods": {"gce": {"model": "mpl"}}}, "methods.gce: model: unknown model 'mpl'"),
    ],
)
def test_bad_regimes_metrics_and_models_are_refused_in_the_plan(with_plug_in, keys, message):
    with pytest.raises(rb.InputError, match=message):
        make_plan(load_config(with_plug_in(PARTS, **{"methods": ["hinge"]} | keys)))


def test_a_clean_cell_points_to_the_line_with_the_wrong_label(train, tmp_path):
    x = torch.rand(200, generator=torch.Generator().manual_seed(0))
    rows = [f"{value:.3f},{'high' if value > 0.5 else 'low'}" for value in x]
    rows[100] = "0.99,low"
    (tmp_path / "table.csv").write_text("\n".join(["size,label", *rows]))
    examples = train({"path": "table.csv"})[0].training_examples
    assert examples.source[examples.mean_margin.idxmin()] == "line 102"
