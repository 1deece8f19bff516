"""A plug-in's stored or interrupted work gives what fresh work would, wherever the plug-in keeps its values."""

import shutil
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from robustbench_lm.store import Store
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.training import Saver

HEAD = """
import functools, itertools, json, os, random, sqlite3, subprocess, time
from pathlib import Path
import numpy as np, torch, torch.nn.functional as F
from robustbench_lm import register
HERE = Path(__file__).parent
"""
LOSS = """
{top}
@register.loss("own")
def own():
    steps = [0]
    {factory}
    def loss(model, x, y, *, progress, index):
        steps[0] += 1
        if steps[0] == 15 and os.path.exists("interrupt".upper()):
            raise KeyboardInterrupt
        {step}
        return F.cross_entropy(model(x) * scale, y, reduction="none")
    return loss
"""
#: Its name is in no text of the plug-in, and Python does not open it.
UNSEEN = "float(subprocess.check_output('cat scale.tx?', shell=True))"
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Teacher(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x * self.scale


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny["evaluate"] |= {"transfer": False, "threats": {}}
    return tiny | {"plugins": ["own.py"], "methods": {"own": {}}, "seeds": [0], "train": {"steps": 20}}


def write_loss(top="", factory="pass", step="pass"):
    Path("own.py").write_text(HEAD + LOSS.format(top=top, factory=factory, step=step))


def write_scale(value, monkeypatch):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(Teacher(value)).save("teacher.pt")
    np.where(np.arange(1438) == 700, 100 * value, 1).astype("f").tofile("weights.bin")
    for name in ("scale.txt", "epoch-3.json"):
        Path(name).write_text(str(value))
    with closing(sqlite3.connect("scale.db")) as base, base:
        base.executescript(f"drop table if exists t; create table t as select {value}")
    monkeypatch.setenv("OWN_SCALE", str(value))


def late(expression):
    return {"step": f"scale = {expression} if steps[0] > 12 else 1"}


def cached(config, **options):
    return [found == total for found, total in dry_run(config, **options).stages.values()]


@pytest.mark.parametrize(
    "code",
    [
        {"factory": "scale = torch.jit.load(str(HERE / 'teacher.pt'))(torch.ones(()))"},
        {"factory": "w = np.memmap('weights.bin', 'f')", "step": "scale = torch.tensor(w[index])[:, None]"},
        {"factory": f"scale = {UNSEEN}"},
        {"step": f"scale = {UNSEEN} if 0.5 < progress < 0.7 else 1"},
        late("sqlite3.connect(f'{HERE}/scale.db').execute('select * from t').fetchone()[0]"),
        late("json.load(open(f'epoch-{1 + 2 * bool(steps)}.json'))"),
        late("float(os.environ['OWN_SCALE'])"),
    ],
)
def test_a_training_is_reused_until_what_its_loss_reads_is_replaced(config, study, monkeypatch, code):
    write_scale(1.0, monkeypatch)
    write_loss(**code)
    config["train"] = {"steps": 14, "batch_size": 719}
    first = study(config).history
    assert cached(config) == [True, True]
    write_scale(3.0, monkeypatch)
    assert not study(config).history.equals(first)


PARTS = """
@register.model("own")
def model():
    class Net(torch.nn.Linear):
        scale = {model}
        def forward(self, x):
            return super().forward(x.flatten(1)) + (0 if self.training else self.scale * torch.arange(10) / 9)
    return lambda shape, classes: Net(64, classes)

@register.metric("own")
def metric():
    return lambda: {metric}

@register.attack("own")
def attack():
    return lambda model, x, y, *, threat: threat.project(x + 0.003 * {attack} ** 4 * (x.roll(1, 0) - x), x)

@register.regime("own")
def regime(*, rate: float):
    return lambda y: y.where(y != int({regime}), 0)
"""


@pytest.mark.parametrize("kind", ["model", "metric", "attack", "regime"])
def test_every_kind_of_plug_in_is_replayed(config, study, monkeypatch, kind):
    Path("own.py").write_text(
        HEAD + PARTS.format_map(dict.fromkeys(("model", "metric", "attack", "regime"), 1) | {kind: UNSEEN})
    )
    config["evaluate"] |= {"metrics": "own", "suite": "own", "threats": {"linf": 0.5}, "cells": "clean"}
    config |= {"model": "own", "methods": ["hinge"], "regimes": {"own": 0.1} if kind == "regime" else {}}

    def results():
        return study(config).results.query("metric != 'train_seconds'")

    Path("scale.txt").write_text("1")
    first = results()
    assert cached(config) == [True, True]
    Path("scale.txt").write_text("4")
    assert cached(config) == [kind in ("metric", "attack"), False]
    assert not results().equals(first)


@pytest.mark.parametrize(
    "code",
    [
        {
            "top": "scale, LOG = 1, HERE / 'log.txt'",
            "step": "if steps[0] == 19: LOG.write_text(str(time.time()))",
        },
        {
            "top": "scale = 1; os.path.exists('log.json') or open('log.json', 'w').write('[]')",
            "step": "Path('log.json').write_text(json.dumps([*json.loads(Path('log.json').read_text()), 1]))",
        },
        {
            "top": "from torch.utils.tensorboard import SummaryWriter\nscale, w = 1, SummaryWriter(f'{time.time()}')",
            "step": "w.add_scalar('progress', progress)",
        },
        {"factory": "random = np.random.default_rng()", "step": "scale = random.uniform(1, 2)"},
    ],
)
def test_a_logger_or_unseeded_noise_does_not_spoil_the_store(config, study, code):
    if "tensorboard" in code.get("top", ""):
        pytest.importorskip("tensorboard")
    write_loss(**code)
    study(config)
    assert cached(config) == [True, True]


def test_a_copied_project_and_another_machines_rounding_find_the_work(config, study, monkeypatch, tmp_path):
    write_scale(1.0, monkeypatch)
    write_loss(factory=f"scale = torch.jit.load('teacher.pt')(torch.ones(())) * {UNSEEN}")
    study(config)
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy")))
    (tmp_path / "teacher.pt").unlink()
    assert cached(config) == [True, True]
    Path("scale.txt").write_text("1.001")
    assert cached(config) == [False, False]
    monkeypatch.setattr("robustbench_lm.replay._rounding", lambda: "another machine's")
    assert cached(config) == [True, True]


def test_a_stale_record_is_kept_but_not_shown_when_its_training_cannot_be_done_again(config, study):
    write_loss(step="scale = torch.jit.load('teacher.pt').scale")
    torch.jit.script(Teacher(1.0)).save("teacher.pt")
    study(config)
    Path("teacher.pt").rename("away.pt")
    assert study(config).manifest.failures
    Path("away.pt").rename("teacher.pt")
    assert cached(config) == [True, True]


#: Each term of `scale` remembers in another place.
REMEMBERING = {
    "top": """import helper
N, a, b, c, d = 0, random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()
class Counted: n = 0
def by_default(seen=[]): seen.append(1); return len(seen)""",
    "factory": "by_id, delta = {}, torch.zeros((), requires_grad=True)",
    "step": """global N
        N += 1; Counted.n += 1; helper.SEEN.append(1); model.n = getattr(model, "n", 0) + 1
        w = next(model.parameters()); by_id[id(w)] = by_id.get(id(w), 0) + 1
        if steps[0] == 5: w.requires_grad_(False)
        counts = N + Counted.n + len(helper.SEEN) + model.n + by_id[id(w)] + by_default()
        drawn = a.random() + b.random() + c.rand() + torch.rand((), generator=d) + random.random()
        scale = counts / 100 + drawn + delta + (0 if delta.grad is None else delta.grad.item() / 100)""",
}


@pytest.mark.parametrize(
    ("resumes", "code"),
    [
        (True, REMEMBERING),
        (False, {"top": "count = itertools.count()", "step": "scale = 1 + next(count) % 4"}),
        (False, {"factory": "count = (n % 4 for n in range(999))", "step": "scale = 1 + next(count)"}),
        (
            False,
            {
                "top": "@functools.cache\ndef drawn(n): return torch.rand(())",
                "step": "scale = drawn(steps[0] > 9)",
            },
        ),
        (False, {"step": "scale = 1; steps[0] == 9 and model.register_forward_hook(lambda m, x, z: 2 * z)"}),
    ],
)
def test_an_interrupted_training_ends_like_a_whole_one(config, study, caplog, monkeypatch, resumes, code):
    monkeypatch.setattr(Saver, "due", lambda saver: saver.every == 0 and Path("INTERRUPT").exists())
    Path("helper.py").write_text("SEEN = []")
    write_loss(**code)
    whole = study(config, store="whole")
    Path("INTERRUPT").touch()
    with pytest.raises(KeyboardInterrupt):
        study(config, save_every=0)
    Path("INTERRUPT").unlink()
    (saved,) = Path("reports/.store/unfinished").iterdir()
    assert Store.open("reports/.store").get("unfinished", saved.stem).metadata["step"] == 14
    resumed = study(config)
    assert resumed.manifest.models == whole.manifest.models and resumed.history.equals(whole.history)
    assert ("starts over" not in caplog.text) == resumes


def test_an_interrupted_training_starts_over_if_its_teacher_is_replaced(config, study):
    write_loss(step=f"scale = {UNSEEN}")
    Path("scale.txt").write_text("1")
    Path("INTERRUPT").touch()
    with pytest.raises(KeyboardInterrupt):
        study(config, save_every=0)
    Path("INTERRUPT").unlink()
    Path("scale.txt").write_text("3")
    assert study(config).history.equals(study(config, store="fresh").history)
