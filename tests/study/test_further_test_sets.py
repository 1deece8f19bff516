"""Further test sets, against a plain loop over the same files."""

import numpy as np
import pandas as pd
import pytest
import torch

from robustbench_lm import InputError, check


def accuracy(model, x, y):
    return (model(torch.as_tensor(x, dtype=torch.float32).view(-1, 1, 8, 8)).argmax(1).numpy() == y).mean()


@pytest.fixture
def shifted(digits, tmp_path):
    """An archive, and a folder in the layout of CIFAR-10-C."""
    x, y = (255 * digits.test.x).byte().movedim(1, 3).numpy()[:90], digits.test.y.numpy()[:90]
    np.savez(tmp_path / "night.npz", x=x // 6, y=y)
    (tmp_path / "digits-c").mkdir()
    np.save(tmp_path / "digits-c" / "labels.npy", np.tile(y, 5))
    np.save(tmp_path / "digits-c" / "dim.npy", np.concatenate([x // s**2 for s in range(1, 6)]))
    np.save(tmp_path / "digits-c" / "roll.npy", np.concatenate([np.roll(x, s, 1) for s in range(5)]))
    return x, y


def test_trained_and_loaded_models_are_scored_and_compared(study, tiny, shifted, with_report):
    x, y = shifted
    tiny["evaluate"]["test_sets"] = {"night": "night.npz", "c": "digits-c"}
    first = study(tiny, out="first")
    tiny["methods"]["shipped"] = {"model": str(next((first.folder / "checkpoints").glob("*plain*seed0*")))}
    run, model = study(tiny), first.model("plain", seed=0)
    for method in ("plain", "shipped"):
        rows = run.results.query(f"metric == 'test_set_accuracy' and method == '{method}' and seed == 0")
        found = rows.fillna({"eps": 0}).set_index(["threat", "eps"])["value"]
        assert found["night", 0] == accuracy(model, x // 6 / 255, y)
        assert found["c/roll", 2] == accuracy(model, np.roll(x, 1, 1) / 255, y)
        assert found["c", 3] == pytest.approx((found["c/roll", 3] + found["c/dim", 3]) / 2)
        assert found["c", 0] == pytest.approx(found["c"].iloc[1:].mean())
    assert {"night", "c", "c/dim"} <= set(run.comparisons.query("metric == 'test_set_accuracy'")["threat"])
    assert "Accuracy on c at severity 3" in (run.folder / "report.html").read_text()
    assert check(first, run).passed and not check(first, run, floors={"test_set_accuracy:night": 1}).passed
    np.savez("night.npz", x=x, y=y)
    assert "The test set night has other examples." in check(first, study(tiny)).problems


def test_a_table_is_scaled_as_the_training_table_is(study, tiny):
    rows = pd.DataFrame({"size": np.linspace(0, 100, 200), "city": ["Bern", "Oslo"] * 100})
    rows["label"] = np.where(rows["size"] > 50, "large", "small")
    rows.to_csv("table.csv", index=False)
    rows[140:].assign(label=["large"] * 45 + ["small"] * 15)[["label", "city", "size"]].to_csv(
        "later.csv", index=False
    )
    tiny |= {"dataset": "table.csv", "methods": ["cross-entropy"], "seeds": 0}
    tiny["evaluate"]["test_sets"] = {"later": "later.csv"}
    assert study(tiny).results.query("threat == 'later'")["value"].item() == 0.75


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "no such file"),
        ({"x": np.zeros((4, 9, 9)), "y": np.zeros(4)}, r"its inputs are \(1, 9, 9\)"),
        ({"x": np.zeros((4, 8, 8)), "y": np.full(4, 11)}, "no class '11'"),
        ({"x": np.full((4, 8, 8), 200.0), "y": np.zeros(4)}, "Divide pixels by 255"),
    ],
)
def test_one_that_does_not_fit_stops_the_study_before_any_work(study, tiny, tmp_path, arrays, message):
    if arrays:
        np.savez("night.npz", **arrays)
    tiny["evaluate"]["test_sets"] = {"night": "night.npz"}
    with pytest.raises(InputError, match=f"evaluate.test_sets.night.*{message}"):
        study(tiny)
    assert not list(tmp_path.rglob("*.safetensors"))
