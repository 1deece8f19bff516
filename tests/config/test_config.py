import pytest

from robustbench_lm.config import load_config
from robustbench_lm.errors import InputError
from robustbench_lm.study.plan import make_plan

BASE = "dataset: digits\nmethods: [hinge]\n"


@pytest.mark.parametrize("dataset", ["t.CSV", "{path: t.CSV}", "{name: files, path: t.CSV}", "[t.CSV]"])
def test_a_path_is_a_data_set_and_a_table_defaults_to_a_dense_model(tmp_path, dataset):
    (tmp_path / "c.yaml").write_bytes(f"\ufeffdataset: {dataset}\r\nmethods: [hinge]\r\n".encode())
    config = load_config(tmp_path / "c.yaml").config
    assert (config.dataset[0].name, config.dataset[0].settings) == ("files", {"path": "t.CSV"})
    assert config.model[0].name == "mlp"


def test_paths_start_from_the_config(tmp_path, colours):
    colours()
    (tmp_path / "c.yaml").write_text("dataset: {path: colours}\nmethods: [hinge]\n")
    assert make_plan(load_config(tmp_path / "c.yaml")).datasets["colours"].train_size == 12


def test_certification_reaches_the_protocol():
    config = {"dataset": "digits", "methods": ["hinge"], "evaluate": {"exact_seconds": 2}}
    protocol = make_plan(load_config(config)).protocol
    assert (protocol.certify, protocol.exact_seconds) == (True, 2)


ALIASES = "a0: &a0 [0, 0, 0, 0, 0, 0, 0, 0]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 8)}]}}\n" for n in range(1, 12)
)
GRID = f"{list(range(1, 401))}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "#" * 100_000, "limit of 100,000 bytes"),
        (BASE + "seeds: " + "[" * 30 + "]" * 30, "limit of 20 levels"),
        (BASE + "seeds:\n" + "- " * 40_000, "limit of 20 levels"),
        (BASE + ALIASES, "limit of 50,000"),
        (BASE + MERGES, "limit of 50,000"),
        (BASE + "train:\n  lr:\xa00.1\n  epochs: 2", "Replace the no-break space"),
        (
            f"dataset: digits\nseeds: {GRID}\nmethods: {{l-softmax: {{sweep: {{m: {GRID}}}}}}}",
            "limit of 100,000",
        ),
        (BASE + "name: !!python/object/apply:print [ran]", "broken YAML at line 3"),
        (BASE + "label: y", "`label` goes inside `dataset`"),
        ("dataset: {path: ., image_size: 100000}\nmethods: [hinge]", "limit of 4,096"),
    ],
    ids=["bytes", "depth", "great depth", "aliases", "merges", "space", "trainings", "tag", "label", "side"],
)
def test_limits_and_mistakes(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        make_plan(load_config(tmp_path / "c.yaml"))
