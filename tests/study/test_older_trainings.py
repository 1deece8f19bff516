"""A training that the first release stored is reused, and the run says where it differs from today's."""

from torch import nn

from robustbench_lm import register
from robustbench_lm.store import Record, Store


def test_a_reused_training_that_mixed_examples_under_batch_norm_is_remarked_on(study, tiny):
    layers = lambda classes: (nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, classes))  # noqa: E731
    register.model("normed")(lambda: lambda shape, classes: nn.Sequential(nn.Flatten(), *layers(classes)))
    methods = {
        "plain": {"loss": "large-margin"},
        "normed": {"loss": "large-margin", "model": "normed"},
        "mixed": {"loss": "large-margin", "model": "normed", "batch_norm": "mixed"},
    }
    config = tiny | {"methods": methods, "seeds": 0}

    def remarked():
        remarks = study(config, store="store").manifest.remarks
        return [method for method, said in remarks.items() if "batch_norm: mixed" in " ".join(said)]

    assert remarked() == []
    store = Store.open("store")
    for key in [path.stem for path in (store.root / "trainings").rglob("*.safetensors")]:
        record = store.get("trainings", key)
        del record.metadata["remarks"]
        store.put("trainings", key, Record(record.metadata, record.arrays))
    assert remarked() == ["normed"]
