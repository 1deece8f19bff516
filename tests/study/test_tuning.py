"""Sweeps, tuning, checkpoints and the further regimes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robustbench_lm import register


def test_a_sweep_makes_one_method_per_value(study, tiny):
    tiny["methods"]["angular"] = {"loss": "l-softmax", "sweep": {"m": [1.5, 3], "train.dropout": [0.1]}}
    run = study(tiny | {"seeds": 0})
    assert run.manifest.methods == [
        "plain",
        "angular m=1.5 train.dropout=0.1",
        "angular m=3 train.dropout=0.1",
    ]
    assert set(run.comparisons.verdict) == {"inconclusive"}


def test_every_method_gets_the_same_budget_and_the_best_candidate(study, tiny):
    tiny["methods"]["angular"]["tune"] = {"m": [1, 2, 3]}
    run = study(
        tiny | {"seeds": 0, "tuning": {"budget": 4, "metric": "accuracy", "tune": {"train.lr": [1e-6, 0.02]}}}
    )
    assert run.tuning.groupby("method").trainings.sum().tolist() == [4, 4]
    for _, tried in run.tuning.groupby("method"):
        (chosen,) = tried[tried.chosen == 1].itertuples()
        assert (json.loads(chosen.settings)["train.lr"], chosen.score) == (0.02, tried.score.max())
    assert (run.results.query("metric == 'clean_accuracy'").value > 0.7).all()
    assert any("as noisy as the training labels" in note for note in run.manifest.notes)


@pytest.mark.parametrize("metric", ["accuracy", "robust_accuracy", "median_margin"])
def test_changing_the_test_labels_changes_no_tuning_choice(study, tiny, digits, metric):
    @register.dataset("relabelled")
    def relabelled(*, shift: int):
        return digits.train.x[:200], digits.train.y[:200], digits.test.x, (digits.test.y + shift) % 10

    tiny |= {
        "seeds": 0,
        "methods": ["cross-entropy"],
        "model": "linear",
        "validation": {"checkpoint": "selected"},
        "train": {"steps": 5},
    }
    tiny |= {"tuning": {"metric": metric, "tune": {"train.lr": [1e-4, 0.05, 0.005]}}}
    # Separate stores, so that the second run has to make every choice again.
    true, false = (
        study(tiny | {"dataset": {"name": "relabelled", "shift": s}}, store=f"s{s}") for s in (0, 1)
    )
    assert true.tuning.equals(false.tuning)
    assert true.history.equals(false.history)
    assert true.tuning.score.nunique() > 1
    assert true.results.value[0] > false.results.value[0] + 0.1


def test_under_noise_the_selected_checkpoint_beats_the_last(study, tiny):
    tiny |= {
        "model": "mlp",
        "train": {"steps": 400, "lr": 0.003, "schedule": "constant"},
        "methods": ["cross-entropy"],
    }
    tiny |= {
        "regimes": {"label_noise": 0.6},
        "validation": {"labels": "clean", "checkpoint": "selected"},
        "evaluate": {"threats": {}, "margins": [], "measures": []},
        "seeds": 0,
    }
    noisy = study(tiny).results.query("label_noise > 0").set_index("metric").value
    assert noisy["clean_accuracy"] == noisy["selected_accuracy"] > noisy["last_accuracy"] + 0.1
    assert 0 < noisy["memorised_noise"] < 0.5


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": "sgd"},
        {"optimizer": "rmsprop", "lr": 0.002},
        {"optimizer": "adamw", "weight_decay": 0.1},
        {"weight_decay": 0.01},
        {"dropout": 0.2},
        {"schedule": "step"},
        {"grad_clip": 0.01},
        {"augment": {"shift": 1}},
    ],
)
def test_every_training_setting_has_an_effect(study, tiny, change):
    methods = {"plain": "cross-entropy", "changed": {"loss": "cross-entropy", "train": change}}
    losses = study(tiny | {"methods": methods, "seeds": 0}).history.groupby("method").loss
    assert losses.last()["plain"] != losses.last()["changed"]
    assert (losses.last() < losses.first()).all()


def test_asymmetric_noise_and_labels_from_a_file(study, tiny, digits):
    labels = digits.train.y.clone()
    labels[:719] = (labels[:719] + 1) % 10
    Path("labels.csv").write_text(
        "index,crowd\n" + "".join(f"{i},{int(labels[i])}\n" for i in range(1437, -1, -1))
    )
    regimes = {
        "asymmetric_noise": {"rates": 0.5, "map": {7: 1}},
        "label_file": {"path": "labels.csv", "columns": "crowd"},
    }
    results = study(tiny | {"regimes": regimes, "methods": ["hinge"], "seeds": 0, "validation": None}).results
    realised = results.query("metric == 'realised_noise'").set_index("noise_type").value.to_dict()
    assert realised == pytest.approx({"asymmetric": 0.05, "file:crowd": 0.5}, abs=0.002)


def test_verification_from_an_lfw_pairs_file(study, tiny, digits):
    for digit in (0, 1):
        Path(f"faces/P_{digit}").mkdir(parents=True)
        for number, image in enumerate(digits.test.x[digits.test.y == digit][:12], 1):
            pixels = Image.fromarray(np.uint8(image[0] * 255)).resize((32, 32), Image.Resampling.NEAREST)
            pixels.convert("RGB").save(f"faces/P_{digit}/P_{digit}_{number:04d}.png")
    lines = [f"P_0\t{i}\t{i + 1}\r\nP_0\t{i}\tP_1\t{i}\r\n" for i in range(1, 11)]
    Path("pairs.txt").write_text("2\t5\r\n" + "".join(lines), encoding="utf-8-sig")
    tiny["evaluate"] |= {"pairs": {"file": "pairs.txt", "images": "faces"}, "gaussian_noise": [0.01, 1]}
    results = study(tiny | {"methods": ["cross-entropy"], "seeds": 0}).results.set_index("metric")
    assert results.loc["verification_auc", "n"] == 20
    assert results.loc["verification_auc", "value"] > 0.95
    slight, heavy = results.loc["gaussian_accuracy", "value"]
    assert slight > heavy + 0.3
