"""The gate on rare classes, loaded checkpoints and stale folders, through the command."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from robustbench_lm import check, read_run

EVAL = "eval net.py:build --weights w.pt --suite fgsm --eps 0.1"
EVALUATE = "evaluate: {suite: fgsm, threats: {linf: [0.1]}, margins: [], measures: [], examples: 100, transfer: false}"


def set_threshold(threshold):
    weight = torch.tensor([[0.0, 0], [20, 0]])
    torch.save({"weight": weight, "bias": torch.tensor([0, -20 * threshold])}, "w.pt")


@pytest.fixture
def command(run_bench, without_report):
    """40 rare cases in 400, which lie evenly from 0.6 to 1 in the first feature. All others lie below 0.3."""
    first = np.concatenate([np.linspace(0, 0.3, 360), np.linspace(0.6, 1, 40)])
    x = np.stack([first, np.random.default_rng(0).random(400)], 1).astype("float32")
    y = (first > 0.5).astype(int)
    np.savez("all.npz", x=x, y=y)
    np.savez("common.npz", x=x[:360], y=y[:360])
    np.savez("easy.npz", x=x[(first < 0.5) | (first > 0.88)], y=y[(first < 0.5) | (first > 0.88)])
    Path("net.py").write_text("import torch\ndef build(): return torch.nn.Linear(2, 2)")
    Path("s.yaml").write_text(
        f"dataset: {{path: all.npz}}\nmethods: {{m: {{model: 'net.py:build', weights: w.pt}}}}\n{EVALUATE}"
    )
    set_threshold(0.45)

    def command(line, code=0):
        result = run_bench(*shlex.split(line))
        assert result.exit_code == code, result.output
        return result.output

    return command


def test_one_checkpoint_of_a_study_is_gated_by_its_balanced_accuracy_on_the_whole_split(command):
    command("run s.yaml --workers 1 --out run")
    output = command("baseline run base")
    assert "seeds" not in output
    assert "cannot fall" not in output
    for threshold, value, verdict in (0.605, 0.9875, "inconclusive"), (0.8, 0.75, "regression"):
        set_threshold(threshold)
        command("run s.yaml --workers 1 --out run")
        (found,) = (f for f in check("base", "run").findings if f.metric.metric == "balanced_accuracy")
        assert (found.value, found.verdict, found.needs_evidence) == (value, verdict, False)


@pytest.mark.parametrize(("data", "kept"), [("common.npz", 0), ("easy.npz", 12)])
def test_a_test_set_that_has_lost_most_of_its_rare_class_does_not_pass(command, data, kept):
    command(f"{EVAL} --data all.npz --out trusted")
    command("baseline trusted base")
    set_threshold(0.75)
    command(f"{EVAL} --data {data} --out run")
    assert f"Only {kept} of the baseline's 40 examples" in command("check base run", 3)


@pytest.mark.parametrize("line", [f"{EVAL} --data all.npz -o run", "evaluate net.py:build --out run"])
def test_a_guessed_option_or_command_marks_the_folder(command, line):
    command(f"{EVAL} --data all.npz --out run")
    command("baseline run base")
    command(line, 2)
    command("check base run", 3)


def test_a_merger_that_fails_marks_the_earlier_one(command):
    command("run s.yaml --workers 1 --out a")
    command("run s.yaml --workers 1 --out b")
    command("report a b --out all")
    command("baseline all base")
    command("report a missing --out all", 2)
    command("check base all", 3)
    command("report a b --out all")
    command("check base all")


def test_a_cell_is_not_named_by_an_absolute_path(command, tmp_path_factory):
    Path("drop.py").write_text(
        "from robustbench_lm import register\n"
        "@register.regime('listed')\n"
        "def listed(*, file: str): return lambda y: y.roll(1)"
    )
    Path("t.yaml").write_text(
        "plugins: [drop.py]\ndataset: digits\nmodel: linear\nmethods: [cross-entropy]\nseeds: 0\n"
        "train: {steps: 20, lr: 0.1}\nevaluate: {threats: {}, margins: [], measures: []}\n"
        f"regimes: {{listed: ['{tmp_path_factory.mktemp('home')}/rows.txt']}}"
    )
    command("run t.yaml --workers 1 --out run")
    assert set(read_run("run").results["noise_type"]) == {"none", "listed:rows.txt"}
