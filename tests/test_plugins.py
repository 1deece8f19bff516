"""A stored result is served only for the code that made it."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from robustbench_lm import InputError, registry
from robustbench_lm.config import load_config
from robustbench_lm.plugins import load_plugins
from robustbench_lm.reads import Reads
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.study.plan import make_plan

HEAD = """
import functools, json, os
from pathlib import Path
import numpy as np, torch
from safetensors import safe_open
from safetensors.torch import load_file
from robustbench_lm import register
HERE = Path(__file__).parent
"""
LOSS = """
{top}
@register.loss("own")
def own(*, setting=None):
    {factory}
    def loss(model, x, y, *, progress):
        {step}
        return torch.nn.functional.cross_entropy(model(x), y, reduction="none") * scale
    return loss
"""


def write_loss(top="", factory="pass", step="pass"):
    Path("own.py").write_text(HEAD + LOSS.format(top=top, factory=factory, step=step))


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny["evaluate"]["transfer"] = False
    return tiny | {"plugins": ["own.py"], "methods": {"own": {}}, "seeds": [0]}


def key(config):
    return make_plan(load_config(config)).groups[0].trial(0, 0).key


def write_all(value, monkeypatch, only=None):
    """The same number in every place that a plug-in could get it from."""
    Path("package").mkdir(exist_ok=True)
    writers = {
        "helper": lambda: Path("helper.py").write_text(f"SCALE = {value}\ndef scale(): return {value}"),
        "inner": lambda: Path("package/inner.py").write_text(f"def scale(): return {value}"),
        "json": lambda: Path("scale.json").write_text(str(value)),
        "npy": lambda: np.save("scale.npy", value),
        "pt": lambda: torch.save(torch.tensor(value), "scale.pt"),
        "safetensors": lambda: save_file({"s": torch.tensor(value)}, "scale.safetensors"),
        "environment": lambda: monkeypatch.setenv("OWN_SCALE", str(value)),
    }
    for name in [only] if only else writers:
        writers[name]()
    Path("outer.py").write_text("import package.inner\ndef scale(): return package.inner.scale()")


@pytest.mark.parametrize(
    ("changed", "code"),
    [
        ("helper", {"top": "import helper", "step": "scale = helper.scale()"}),
        ("helper", {"top": "from helper import SCALE as scale"}),
        ("helper", {"step": "scale = 1\n        if 0.4 < progress < 0.6: from helper import SCALE as scale"}),
        ("helper", {"step": "scale = __import__('hel' + 'per').scale()"}),
        ("inner", {"top": "import outer", "step": "scale = outer.scale()"}),
        ("json", {"top": "scale = json.loads((HERE / 'scale.json').read_text())"}),
        (
            "json",
            {
                "top": "@functools.cache\ndef read(): return json.load(open('scale.json'))",
                "step": "scale = read()",
            },
        ),
        ("npy", {"factory": "scale = float(np.load(HERE / 'scale.npy'))"}),
        ("pt", {"step": "scale = torch.load('scale' + str() + '.pt')"}),
        ("safetensors", {"factory": "scale = load_file(f'{HERE}/scale.{\"safe\" + str()}tensors')['s']"}),
        (
            "safetensors",
            {"factory": "scale = safe_open(str(HERE / 'scale.safetensors'), 'pt').get_tensor('s')"},
        ),
        ("environment", {"top": "scale = float(os.environ['OWN_SCALE'])"}),
        ("environment", {"step": "scale = float(os.getenv('OWN_SCALE'))"}),
    ],
)
def test_the_key_follows_what_a_loss_depends_on_and_nothing_else(config, monkeypatch, changed, code):
    write_all(1.0, monkeypatch)
    write_loss(**code)
    first = key(config)
    write_all(3.0, monkeypatch, only="npy" if changed == "json" else "json")
    assert key(config) == first
    write_all(2.0, monkeypatch, only=changed)
    assert key(config) != first
    if changed != "pt":  # torch.save writes a serial number too
        write_all(1.0, monkeypatch, only=changed)
        assert key(config) == first


def test_a_helper_that_is_first_imported_during_the_trial_keeps_its_values(config, monkeypatch):
    write_all(1.0, monkeypatch)
    write_loss(step="from helper import SCALE as scale")
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    key(config)
    assert sys.modules["helper"].SCALE == 1


def test_a_self_contained_plug_in_keeps_the_key_of_format_1(config):
    write_loss(
        top="scale = 8 / 255\nclass Net(torch.nn.Module):\n    def forward(self, x): return x",
        step="Net()(x)",
    )
    loss = make_plan(load_config(config)).groups[0].trainings[0].loss
    assert loss.version == registry.component("loss", "own").version


def test_a_log_that_a_loss_writes_is_no_dependency(config, study):
    write_loss(top="scale = 1", step="print(progress, file=open(HERE / 'log.txt', 'a'))")
    study(config)
    assert dry_run(config).stages == {"training": (1, 1), "evaluation": (1, 1)}


def test_an_edited_helper_is_what_is_trained(config, study, monkeypatch):
    write_loss(top="import helper", step="scale = helper.scale()")
    losses = []
    for value in (1.0, 9.0):
        write_all(value, monkeypatch)
        losses.append(study(config).history.loss[0])
    assert losses[1] == pytest.approx(9 * losses[0], rel=1e-3)


def test_the_weights_that_a_model_reads_and_the_helper_of_an_attack(config, monkeypatch):
    write_all(1.0, monkeypatch)
    Path("own.py").write_text(
        HEAD
        + """
@register.model("own")
def model():
    def build(shape, classes):
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))
        net[1].bias.data += load_file(HERE / "scale.safetensors")["s"]
        return net
    return build

@register.attack("own")
def attack():
    return lambda model, x, y, *, threat: x + json.loads((HERE / "scale.json").read_text())
"""
    )
    config |= {"model": "own", "methods": ["hinge"], "evaluate": config["evaluate"] | {"suite": "own"}}
    keys = {key(config), key(config)}
    for changed in ("safetensors", "json"):
        write_all(2.0, monkeypatch, only=changed)
        keys.add(key(config))
    assert len(keys) == 3


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_long_settings_that_differ_in_the_middle(config, study, make):
    write_loss(factory="scale = float(setting.sum())")
    first, second = make(5000), make(5000)
    second[2500] = 5001
    runs = [study(config | {"methods": {"own": {"setting": value}}}) for value in (first, second)]
    assert runs[1].history.loss[0] == pytest.approx(2 * runs[0].history.loss[0], rel=1e-3)
    assert runs[0].manifest.config != runs[1].manifest.config
    assert dry_run(config | {"methods": {"own": {"setting": make(5000)}}}).stages["training"] == (1, 1)


def test_what_cannot_be_fingerprinted_is_done_again_with_the_reason(config, caplog):
    write_loss(top="scales = (1 for _ in iter(int, 1))", step="scale = next(scales)")
    assert key(config) != key(config)
    assert "no telling whether the loss 'own' has changed" in caplog.text and "generator" in caplog.text


def test_foolboxs_version_is_in_an_evaluations_key(config, monkeypatch):
    write_loss(top="scale = 1")
    first = key(config)
    monkeypatch.setattr("robustbench_lm.study.specs.metadata.version", lambda _: "3.9")
    assert key(config) != first


def test_a_losss_random_numbers_follow_the_seed(config, study):
    Path("own.py").write_text(
        HEAD
        + """
import random
AT_IMPORT = torch.rand(()).item()

@register.loss("own")
def own():
    scale = [AT_IMPORT + np.random.rand() + random.random() + torch.rand(()).item()]
    def loss(model, x, y, *, progress):
        return torch.nn.functional.cross_entropy(model(x), y, reduction="none") * scale[0]
    loss.prepare = lambda model: torch.nn.init.normal_(next(model.parameters()))
    return loss
"""
    )
    first, second = (study(config, store=store).history for store in "ab")
    assert first.equals(second)


def test_two_files_cannot_register_one_name(config):
    write_loss(top="scale = 1")
    Path("other.py").write_text(Path("own.py").read_text())
    with pytest.raises(
        InputError, match=r"'own' is registered twice: by own in .*own.py and by own in .*other.py"
    ):
        load_plugins([Path("own.py"), Path("other.py")])
    load_plugins([Path("own.py"), Path("./own.py")])
    load_plugins([Path("other.py")])


def test_cells_of_a_notebook(config):
    """Each study doubles the loss's scale in another way. One runs in workers, whose import would find the edit."""
    cell = """
@register.loss("own", version={version})
def own():
    def loss(model, x, y, *, progress):
        return F.cross_entropy(model(x), y, reduction="none") * SCALE * helper.scale() * helper.EXTRA
    return loss
"""
    cells = [
        "import importlib, pathlib, robustbench_lm as rb, robustbench_lm.study.publish, torch.nn.functional as F",
        "rb.study.publish.write_report, register, seen = (lambda *_: None), rb.register, []",
        f"def study(workers=1): seen.append(rb.run({config | {'plugins': []}}, workers=workers).history.loss[0])",
        "pathlib.Path('helper.py').write_text('EXTRA = 1\\ndef scale(): return 1')",
        "import helper",
        "SCALE = 1" + cell.format(version=1),
        "study()",
        "SCALE = 2" + cell.format(version=1),
        "study()",
        "SCALE = 4; study()",
        "pathlib.Path('helper.py').write_text('EXTRA = 2.\\ndef scale(): return 2.')",
        cell.format(version=2),
        "study(workers=2)",
        "importlib.reload(helper); study()",
        "print([round(loss / seen[0]) for loss in seen])",
    ]
    script = "import IPython, json, sys; shell = IPython.InteractiveShell()\n"
    script += "for cell in json.load(sys.stdin): shell.run_cell(cell, store_history=True).raise_error()"
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps(cells),
        env=os.environ | {"IPYTHONDIR": "ipython"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("[1, 2, 4, 4, 16]\n"), done.stdout + done.stderr
    assert "helper.py was edited after it was imported" in done.stderr


def test_finalisers_of_other_objects_are_not_among_the_calls_that_are_watched():
    class Cycle:
        def __del__(self):
            pass

    garbage, reads = Cycle(), Reads(lambda file: file == __file__)
    garbage.own = garbage
    gc.collect()
    with reads.of_calls():
        young = Cycle()
        young.own = young
        del garbage, young
        _ = [[] for _ in range(20_000)]
    assert "__del__" not in {code.co_name for code in reads.ran} and gc.isenabled()
