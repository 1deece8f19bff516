"""Plug-in parts of a recipe, robust accuracy curves and trackers, in a whole study."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import robustbench_lm as rb
from robustbench_lm.config import load_config
from robustbench_lm.data import Split
from robustbench_lm.store import read_record, write_record
from robustbench_lm.study.curves import PASSES, RobustCurves, robust_accuracy
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.study.plan import make_plan
from robustbench_lm.threat import Threat

PARTS = """
import json, torch, torch.nn.functional as F
from robustbench_lm import register

@register.optimizer("my-sgd")
def my_sgd():
    return torch.optim.SGD

@register.optimizer("rate-only")
def rate_only():
    return lambda parameters, lr: torch.optim.SGD(parameters, lr)

@register.schedule("my-line")
def my_line(*, slope: float = 1):
    return lambda progress: 1 - slope * progress

@register.augmentation("my-negative")
def my_negative():
    return lambda x: 1 - x

@register.augmentation("cropped")
def cropped():
    return lambda x: x[..., 1:]

@register.loss("on-negatives")
def on_negatives(*, warm: list[int] = [0, 0]):
    return lambda model, x, y: F.cross_entropy(model(1 - x), y, reduction="none") * (warm.pop() if warm else 1)

@register.loss("late-start")
def late_start():
    calls = []
    return lambda model, x, y: F.cross_entropy(model(x), y, reduction="none") * (calls.append(0) or len(calls) > 2)

@register.tracker("lines")
def lines(*, path: str):
    def log(row, *, trial, stored):
        with open(path, "a") as file:
            print(json.dumps([trial["method"], row["step"], stored]), file=file)

    return log

@register.tracker("broken")
def broken():
    return lambda row: 1 / 0
"""


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    tiny["evaluate"] |= {"transfer": False}
    return tiny | {"plugins": "parts.py", "methods": ["cross-entropy"], "seeds": 0}


def test_plug_in_parts_train_as_the_built_in_ones_and_are_keyed_by_content(config, study, tmp_path):
    theirs = {"optimizer": "my-sgd", "schedule": "my-line", "augment": "my-negative"}
    config["train"] = {"steps": 20, "optimizer": "sgd", "lr": 0.02, "nesterov": True, "schedule": "linear"}
    config["methods"] = {"ours": {"loss": "on-negatives"}, "theirs": {"loss": "late-start", "train": theirs}}
    run = study(config)
    torch.testing.assert_close(run.model("theirs").state_dict(), run.model("ours").state_dict())

    def key():
        methods = {"cross-entropy": {"train": theirs}}
        return make_plan(load_config(config | {"methods": methods})).groups[0].trainings[0].key

    before = key()
    assert key() == before
    (tmp_path / "parts.py").write_text(PARTS.replace("1 - slope", "2 - slope"))
    assert key() != before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": {"optimizer": "rate-only", "weight_decay": 0.1}}, "train.weight_decay does not apply"),
        ({"train": {"schedule": {"name": "my-line", "slope": 9}}}, "must give a number of at least 0"),
        ({"train": {"augment": "cropped"}}, "the batch's shape"),
        ({"track": "tensorbord"}, "track: unknown tracker 'tensorbord'. Did you mean 'tensorboard'"),
        ({"track": "lines"}, "path: this key is required"),
    ],
)
def test_a_wrong_part_is_an_error_before_any_training(config, keys, message):
    with pytest.raises(rb.InputError, match=message):
        dry_run(config | keys)


def test_trackers_get_each_history_live_or_from_the_store_and_enter_no_key(config, study, tmp_path, caplog):
    study(config)
    config |= {"methods": ["cross-entropy", "hinge"]}
    config |= {"track": ["broken", "tensorboard", {"name": "lines", "path": "log"}]}
    run = study(config)
    expected = [[row.method, row.step, row.method == "cross-entropy"] for row in run.history.itertuples()]
    assert list(map(json.loads, (tmp_path / "log").read_text().splitlines())) == expected
    assert "the tracker broken failed on hinge/seed0" in caplog.text and not run.manifest.failures
    history = study(config).history
    for method in config["methods"]:
        rows = history[history.method == method]
        events = EventAccumulator(str(run.folder / "tensorboard" / method / "seed0")).Reload().Scalars("loss")
        assert events and [event.step for event in events] == rows.step.tolist()
        assert [event.value for event in events] == pytest.approx(rows.loss.tolist())


@pytest.mark.parametrize(("norm", "dual", "eps"), [("linf", 1, 0.05), ("l2", 2, 0.1)])
def test_the_curves_attack_is_exact_on_a_linear_model(norm, dual, eps):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 2, bias=False), 0.2 + 0.6 * torch.rand(200, 6)
    model.weight.data -= model.weight.data.mean(1, keepdim=True)
    distance = (model(x) @ torch.tensor([1.0, -1])) / (model.weight[0] - model.weight[1]).norm(dual)
    found = robust_accuracy(model, Split(x, torch.zeros(200, dtype=torch.long)), Threat(norm, eps), 64)
    assert 0.1 < found == int((distance > eps).sum()) / 200 < (distance > 0).double().mean() - 0.1


def test_robust_accuracy_on_validation_examples_selects_the_checkpoint(config, study, digits):
    config |= {"methods": ["n-fgsm"], "train": {"steps": 40, "lr": 0.02}}
    config["evaluate"] |= {"threats": {"linf": 0.1}, "suite": "fast"}
    history = study(config | {"validation": {"fraction": 0.2}}).history.dropna(subset="validation_score")
    assert history.step.tolist() == [10, 20, 30, 40] and history.robust_accuracy.equals(
        history.validation_score
    )
    assert history.train_robust_accuracy.between(0.01, history.train_accuracy - 0.1).all()
    assert study(config).history.train_robust_accuracy.count() == 4


@pytest.mark.parametrize("loss", ["adversarial", "n-fgsm"])
@pytest.mark.parametrize("epochs", [40, 400, 4000])
def test_the_curves_take_under_a_twentieth_of_the_trainings_passes(config, loss, epochs):
    config |= {"methods": {loss: {"norm": "linf", "eps": 0.1}}, "train": {"epochs": epochs}}
    training = make_plan(load_config(config)).groups[0].trainings[0]
    curves, passes = (
        RobustCurves.of(training),
        training.steps * 64 * (training.loss.settings.get("steps", 1) + 1),
    )
    assert len(curves.steps) * 1.5 * curves.examples * PASSES <= 0.05 * passes
    assert curves.steps[-1] == training.steps and (len(curves.steps) == 20) == (epochs > 40)


def test_margins_that_were_averaged_through_a_long_training_are_not_served(config, study, tmp_path):
    config |= {"train": {"epochs": 11, "batch_size": 700}}
    assert len(study(config).training_examples)
    (path,) = tmp_path.rglob("trainings/**/*.safetensors")
    record = read_record(path)
    del record.metadata["early_margins"]
    write_record(path, record)
    run = study(config)
    assert run.training_examples.empty and "before memorising" in str(run.manifest.notes)


def test_the_usual_cifar_protocol_can_be_written(config):
    train = {"epochs": 200, "batch_size": 128, "optimizer": "sgd", "lr": 0.1, "nesterov": True, "ema": 0.995}
    train |= {"weight_decay": 5e-4, "milestones": [100, 150], "augment": {"shift": 4, "flip": True}}
    attack = {"eps": "8/255", "steps": 10, "step_size": "2/255", "warmup": 0}
    config |= {"model": {"name": "preact-resnet18", "activation": "silu"}, "train": train}
    plan = make_plan(
        load_config(
            config | {"methods": dict.fromkeys(["adversarial", "mart", "awp"], attack | {"norm": "linf"})}
        )
    )
    training = plan.groups[0].trainings[0]
    assert (training.settings.milestones, training.loss.settings["step_size"]) == ((0.5, 0.75), 2 / 255)
    with torch.device("meta"):
        net = training.model.build()((3, 32, 32), 10)
    assert sum(weight.numel() for weight in net.parameters()) == 11_172_170
