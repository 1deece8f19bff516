"""A changed model reaches the gate as changed, even when its file name and the store stay the same."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from robustbench_lm import check
from robustbench_lm.cli import main
from robustbench_lm.store import Store

CODE = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * {scale}

def build():
    return Net(8, 3)
"""


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Evaluates a linear model, always from the same two files and with the same store."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    weight, x = random.normal(size=(3, 8)).astype("f"), random.random((200, 8), dtype="f")
    bias = -weight.sum(1) / 2
    np.savez("data.npz", x=x, y=(x @ weight.T + bias).argmax(1))

    def run(out, *, scale=1, shift=0):
        (tmp_path / "net.py").write_text(CODE.format(scale=scale))
        save_file({"weight": weight, "bias": bias + np.array([shift, 0, 0], "f")}, "net.safetensors")
        model = ["net.py:build", "--weights", "net.safetensors", "--data", "data.npz"]
        done = CliRunner().invoke(main, ["eval", *model, "--eps", "0.02", "--store", "store", "--out", out])
        assert done.exit_code == 0, done.output
        return out

    return run


def test_new_weights_and_new_code_are_attacked_afresh(evaluate):
    trusted = evaluate("trusted")
    assert check(trusted, evaluate("weights", shift=1)).exit_code == 1
    masked = check(trusted, evaluate("code", scale=100_000))
    assert masked.exit_code == 0
    assert "gradients warning" in masked.notes[0]


def test_a_plug_in_attack_whose_mapped_file_is_replaced(assess, colours, colour_model):
    Path("own.py").write_text(
        """import numpy as np
from robustbench_lm import register
@register.attack("own")
def own():
    return lambda model, x, y, *, threat: x.roll(int(np.memmap("shift.bin", "i")[0]), 1)
"""
    )
    folder, found = colours(), []
    for shift in (0, 1):
        np.int32([shift]).tofile("shift.bin")
        options = {
            "plugins": (Path("own.py"),),
            "suite": ("own",),
            "eps": (0.9,),
            "classes": "red,green,blue",
        }
        found += assess(colour_model, folder, **options).results.query("attack == 'own'").value.tolist()
    assert found == [1, 0]


def test_eval_uses_the_result_of_another_that_is_under_way(assess, colours, colour_model, monkeypatch):
    folder, calls = colours(), []
    first = assess(colour_model, folder, classes="red,green,blue")
    (path,) = Path("reports/.store/evaluations").iterdir()
    theirs = path.rename("theirs")
    monkeypatch.setattr("robustbench_lm.study.loaded.measure", lambda *_, **__: calls.append(1))
    background = ThreadPoolExecutor(1)
    with Store.open("reports/.store").claim(path.stem):
        waiting = background.submit(assess, colour_model, folder, classes="red,green,blue")
        time.sleep(1.5)
        theirs.rename(path)
    assert waiting.result().results.equals(first.results) and not calls
