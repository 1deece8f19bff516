import json

import pytest
import torch

from robustbench_lm.data.class_map import ClassMap, read_class_map
from robustbench_lm.data.examples import Examples, numbered
from robustbench_lm.errors import InputError


def examples(*labels):
    return Examples(torch.zeros(len(labels), 1), *numbered(labels), lambda row: f"row {row}")


def test_names_are_asked_for_then_followed(colours, colour_model, run_bench, with_report):
    command = ("eval", colour_model, "--data", colours(), "--eps", "1/255", "--suite", "fgsm", "--out", "out")
    asked = run_bench(*command)
    assert asked.exit_code == 2 and "--classes blue,green,red" in asked.output
    told = run_bench(*command, "--classes", "red,green,blue")
    assert told.exit_code == 0 and "blue=2, green=1, red=0" in told.output
    assert "100.0" in told.output and "chance" not in told.output


def test_a_wrong_order_brings_a_hint(colours, colour_model, assess):
    run = assess(colour_model, colours(), classes="sorted")
    assert (run.examples["label"] == run.examples["prediction"]).sum() == 5  # only green is in its place
    assert all(word in run.manifest.notes[-1] for word in ("chance is 33.3%", "normalisation", "class order"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufefffox\r\nDog\r\ntabby cat\r\n\r\n"),
        ("a.txt", "dog = 1\ntabby cat = 2\n"),
        ("a.json", json.dumps(["fox", "dog", "tabby cat"])),
        ("a.json", json.dumps({"tabby_cat": 2, "dog": 1})),
        ("a.json", json.dumps({"2": "tabby_cat", "1": "dog"})),
    ],
)
def test_class_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    found = examples("dog", "tabby_cat")
    assert read_class_map(str(tmp_path / name), (), found.names).assign(found, 3) == {
        "dog": 1,
        "tabby_cat": 2,
    }


def test_numbers_are_outputs_unless_they_are_the_models_names():
    assert ClassMap().assign(examples("10", "2"), 11) == {"2": 2, "10": 10}
    named = ClassMap((("1",), ("2",)))
    assert named.assign(examples("1", "2"), 2) == {"1": 0, "2": 1}
    with pytest.raises(InputError, match="row 1: unknown class '0'"):
        named.assign(examples("1", "0"), 2)


def test_imagenet_names_and_their_ambiguity():
    pytest.importorskip("timm")
    found = examples("n02123045", "espresso", "Tinca_tinca")
    assigned = read_class_map("imagenet", (), found.names).assign(found, 1000)
    assert assigned == {"espresso": 967, "n02123045": 281, "Tinca_tinca": 0}
    with pytest.raises(InputError, match="choose with --classes maillot=638 or maillot=639"):
        read_class_map("imagenet", (), ()).assign(examples("maillot"), 1000)


def test_sorting_numbers_is_ambiguous():
    with pytest.raises(InputError, match="one way as text and another as numbers"):
        read_class_map("sorted", (), ("2", "10"))


def test_too_few_names_are_refused():
    with pytest.raises(InputError, match="names 2 classes, and the model has 3"):
        read_class_map("a,b", (), ()).assign(examples("a", "b"), 3)
