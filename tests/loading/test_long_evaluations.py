"""An `eval` that takes long: its progress, a time limit, an interruption, and the estimate of its time."""

import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from robustbench_lm import check
from robustbench_lm.attacks import load_suite
from robustbench_lm.attacks.target import Passes
from robustbench_lm.data import Split
from robustbench_lm.evaluation import Protocol, blocks, evaluator, measure_model, pacing
from robustbench_lm.results.folder import read_run
from robustbench_lm.study import one_model, progress

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
"""


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves on a millisecond for each example that the model is given, and interrupts at `stop`."""
    clock, count = SimpleNamespace(now=0.0, stop=None), Passes.count_forward

    def tick(self, examples):
        clock.now += examples / 1000
        if clock.stop and clock.now > clock.stop:
            raise KeyboardInterrupt
        count(self, examples)

    monkeypatch.setattr(Passes, "count_forward", tick)
    for module in (blocks, evaluator, pacing, one_model):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def evaluate(run_bench, without_report, net, clock):
    Path("model.py").write_text(MODEL)
    save_file(net.state_dict(), "w.safetensors")
    names = itertools.count()

    def evaluate(*options, store=None):
        """The output, the seconds on the clock, and the folder."""
        began, out = clock.now, f"out{next(names)}"
        common = [
            "model.py:build",
            "--weights=w.safetensors",
            "--data=digits",
            "--eps=0.08",
            "--batch-size=32",
        ]
        result = run_bench("eval", *common, "--out", out, "--store", store or f"{out}-store", *options)
        return result.output, clock.now - began, out

    return evaluate


@pytest.mark.parametrize("options", [["--examples=300"], ["--examples=100", "--margins", "--certify"]])
def test_an_interrupted_eval_resumes_with_identical_results(evaluate, clock, options):
    _, seconds, whole = evaluate(*options)
    clock.stop = clock.now + 0.75 * seconds
    assert not Path(evaluate(*options, store="kept")[2], "results.csv").exists()
    clock.stop = None
    _, rest, resumed = evaluate(*options, store="kept")
    assert rest < 0.7 * seconds and not list(Path("kept/unfinished").iterdir())
    for table in ("results.csv", "examples.csv.gz"):
        assert Path(whole, table).read_bytes() == Path(resumed, table).read_bytes()


def test_a_time_limit_takes_the_start_of_the_sample(evaluate):
    _, seconds, whole = evaluate()
    output, taken, limited = evaluate(f"--time-limit={0.75 * seconds:.1f}s")
    count = len(read_run(limited).examples)
    assert 0.5 * seconds < taken < 0.77 * seconds and f"{count} of the 359 examples were evaluated" in output
    same_size = read_run(evaluate(f"--examples={count}")[2])
    assert read_run(limited).examples["index"].equals(same_size.examples["index"])
    assert read_run(limited).results["value"].tolist() == pytest.approx(
        same_size.results["value"].tolist(), abs=0.02
    )
    assert check(limited, whole, strict=True)
    assert read_run(evaluate("--time-limit=1h30m")[2]).examples.equals(read_run(whole).examples)


def test_a_sample_like_the_baselines(evaluate):
    baseline = evaluate("--examples=50")[2]
    assert read_run(evaluate("--like", baseline)[2]).examples.equals(read_run(baseline).examples)


def test_a_dry_run_estimates_the_time_and_writes_nothing(evaluate):
    output, _, out = evaluate("--dry-run", store="kept")
    assert not Path(out).exists() and not Path("kept").exists()
    assert 0.5 < int(output.partition("(")[2].split()[0]) / evaluate(store="kept")[1] < 2
    assert "is in the store" in evaluate("--dry-run", store="kept")[0]


def test_progress_moves_within_one_block(net, sample):
    steps = []
    protocol = Protocol(load_suite("standard"), {"linf": (0.05,)})
    measure_model(net, Split(sample[0][:6], sample[1][:6]), protocol, advance=steps.append)
    assert len(steps) > 20 and sum(steps) == pytest.approx(6) and max(steps) < 3


def test_a_log_gets_lines_while_nothing_advances(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_FIRST_LINE", 0.01)
    with progress.progress_bar("Attacking", 6, shown=True) as advance:
        advance(1.5)
        lines, began = "", time.monotonic()
        while lines.count("1/6 (25%)") < 2 and time.monotonic() - began < 30:
            time.sleep(0.01)
            lines += capsys.readouterr().err
    assert lines.count("1/6 (25%)") >= 2 and "left" in lines
