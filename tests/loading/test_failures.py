"""A failed `eval` leaves no results that could pass, and says where it failed."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from robustbench_lm import read_run

MODEL = """import sys, torch
from torch import nn
{top}
class Net(nn.Sequential):
    def forward(self, x):
        {forward}
        return super().forward(x.where(x > self.threshold, 0))

def make(threshold):
    net = Net(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    net.threshold = threshold
    return net

def a(): return make(-1)
def b(): return make(-2)
"""


@pytest.fixture
def evaluate(run_bench, net, without_report):
    save_file(net.state_dict(), "w.safetensors")

    def evaluate(*options, top="", forward="pass", function="a"):
        Path("m.py").write_text(MODEL.format(top=top, forward=forward))
        common = ["--weights=w.safetensors", "--data=digits", "--eps=0.05", "--suite=fgsm", "--out=candidate"]
        return run_bench("eval", f"m.py:{function}", *common, *options)

    assert evaluate().exit_code == run_bench("baseline", "candidate", "base").exit_code == 0
    return evaluate


@pytest.mark.parametrize(
    ("options", "code", "exit_code", "message"),
    [
        ([], {"forward": "return x.flatten(1) * torch.nan"}, 3, "NaN"),
        ([], {"top": "sys.exit()"}, 2, "sys.exit() was called (m.py, line 3)"),
        ([], {"forward": "sys.exit(0)"}, 2, "sys.exit(0) was called (m.py, line 6)"),
        ([], {"forward": "len(x) > 100 and {}['late']"}, 3, "KeyError: 'late' (m.py, line 6)"),
        (["--weights=absent.pt"], {}, 2, "does not exist"),
        ([f"--seed={2**64}"], {}, 2, "--seed: 18446744073709551616 is beyond the limit"),
    ],
)
def test_yesterdays_results_do_not_pass_after_a_failure(
    run_bench, evaluate, options, code, exit_code, message
):
    before = read_run("candidate").results
    result = evaluate(*options, **code)
    assert result.exit_code == exit_code and message in result.output and "Traceback" not in result.output
    if "m.py" in message:
        assert 'm.py", line' in Path("candidate/run-bench-unfinished.txt").read_text()
    for command in (["check", "base", "candidate"], ["baseline", "candidate", "other"]):
        refused = run_bench(*command)
        assert (refused.exit_code, "out of date" in refused.output, message in refused.output) == (
            3,
            True,
            True,
        )
    assert read_run("candidate").results.equals(before)
    assert evaluate().exit_code == run_bench("check", "base", "candidate").exit_code == 0


def test_two_functions_that_agree_on_the_probe_are_two_models(evaluate):
    evaluate(), evaluate(function="b")
    assert len(list(Path("reports/.store/evaluations").iterdir())) == 2


def test_a_folder_against_itself(run_bench, evaluate):
    lax, strict = (run_bench("check", "base", "./base/", *more) for more in ([], ["--strict"]))
    assert (lax.exit_code, strict.exit_code, "one folder" in lax.output) == (0, 4, True)
    assert run_bench("check", "base", "candidate", "--strict").exit_code == 0


@pytest.mark.parametrize("forward", ["x = 0 * x", "x = x.flip(2, 3).roll(3, 2)"])
def test_a_collapsed_model_is_a_regression_and_no_baseline(run_bench, evaluate, forward):
    evaluate(forward=forward)
    result = run_bench("check", "base", "candidate")
    assert (result.exit_code, result.output.startswith("Regression")) == (1, True)
    refused = run_bench("baseline", "candidate", "new")
    assert (refused.exit_code, "--force" in refused.output, Path("new").exists()) == (3, True, False)
    assert run_bench("baseline", "candidate", "new", "--force").exit_code == 0
    assert "Almost anything passes" in run_bench("check", "new", "candidate").output


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_damaged_table_gets_one_line(run_bench, evaluate):
    sound = Path("candidate/examples.csv.gz").read_bytes()
    text = gzip.decompress(sound)
    for damaged in (
        sound[:50],
        sound[:40] + bytes(40) + sound[80:],
        b"",
        gzip.compress(text.replace(b",0,linf", b",1e99,linf")),
    ):
        Path("candidate/examples.csv.gz").write_bytes(damaged)
        result = run_bench("check", "base", "candidate")
        assert (result.exit_code, result.output.count("\n"), "is damaged" in result.output) == (2, 1, True)
    assert evaluate().exit_code == run_bench("check", "base", "candidate").exit_code == 0


def test_the_largest_seed_is_read_back_exactly(evaluate):
    assert evaluate(f"--seed={2**63 - 1}").exit_code == 0
    assert set(read_run("candidate").results.seed) == {2**63 - 1}


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


NETS = {
    "audio": ((1, 40), lambda: nn.Sequential(nn.Conv1d(1, 3, 40), nn.Flatten())),
    "sequence": ((6, 5), Sequence),
    "channels last": ((8, 8, 3), lambda: ChannelsLast(nn.Conv2d(3, 3, 8), nn.Flatten())),
    "flattened": ((8, 8, 3), lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3))),
}


@pytest.mark.parametrize("name", NETS)
def test_arrays_that_fit_the_model_reach_it_as_they_are(assess, monkeypatch, name):
    torch.manual_seed(0)
    shape, make = NETS[name]
    net, x = make(), torch.rand(60, *shape)
    list(net.parameters())[-1].data -= net(x).mean(0)
    np.savez("test.npz", x=x.numpy(), y=net(x).argmax(1).numpy())
    monkeypatch.setattr("robustbench_lm.models.user._call", lambda _: net)
    run = assess("m.py:build", "test.npz")
    assert run.results.value[0] == 1 and "as they are stored" in run.manifest.notes[0]
