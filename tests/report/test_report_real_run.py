"""The page of a real study: its labels, its class names, and the config that makes it again."""

import base64
import html
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from robustbench_lm import InputError, read_run, write_report
from robustbench_lm.registry import components
from robustbench_lm.report import sections
from robustbench_lm.report.methods import LOSSES
from robustbench_lm.study.dry_run import dry_run

PLUGIN = '''
import torch
from robustbench_lm import register

@register.loss("described")
def described():
    """Our <own> loss."""
    return lambda model, x, y, **_: torch.nn.functional.cross_entropy(model(x), y, reduction="none")
'''


@pytest.fixture
def config(tiny, tmp_path):
    """Two classes far apart, with a wrong label on training example 7."""
    y = np.arange(120) % 2
    x = np.float32(0.2 + 0.6 * np.eye(2)[y] + np.random.default_rng(0).uniform(-0.1, 0.1, (120, 2)))
    y[7] = 0
    np.savez(tmp_path / "data.npz", x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    (tmp_path / "own.py").write_text(PLUGIN)
    evaluate = {
        "suite": "fgsm",
        "threats": {"linf": "100/255"},
        "margins": [],
        "transfer": False,
        "measures": [],
    }
    methods = {"described": None, "gce": {"sweep": {"q": [0.5, 1]}}}
    own = {"dataset": {"path": "data.npz"}, "plugins": "own.py", "methods": methods, "evaluate": evaluate}
    return tiny | own | {"seeds": [0], "regimes": {}}


def test_the_page_names_its_commit_and_its_config_makes_it_again(
    config, study, saved, run_bench, monkeypatch
):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "own.py"], ["commit", "-m", "Start"], ["rev-parse", "HEAD"]):
        commit = subprocess.run(git + words, check=True, capture_output=True, text=True).stdout.strip()
    run = study(saved(config | {"class_names": ["cat", "dog"]}), out="first")
    monkeypatch.setattr(sections, "_charts", lambda *_, **__: [])
    page = write_report(run, "first").read_text(encoding="utf-8")
    assert f"{commit} (project)" in page and "Our &lt;own&gt; loss." in page
    assert re.search(
        r'id="labels".*?<tbody>\s*<tr><th scope="row">([^<]*)</th><td>(\w+)', page, re.S
    ).groups() == (
        "train example 7",
        "cat",
    )
    broken = run.examples.query("0 < margin_upper < 1")
    assert len(broken) and (broken.adversarial_prediction == 1 - broken.label).all()

    command, shown = (
        html.unescape(re.search(f'<pre class="{name}">(.*?)</pre>', page, re.S)[1])
        for name in ("command", "config")
    )
    file, content = re.search(r'download="(.*?)" href="data:.*?,(.*?)"', page).groups()
    assert base64.b64decode(content).decode() == shown
    Path(file).write_text(shown, encoding="utf-8")
    result = run_bench(*shlex.split(command)[1:], "--store=empty", "--out=again", "--workers=1")
    assert result.exit_code == 0, result.output
    assert_frame_equal(read_run("again").examples, read_run("first").examples)
    assert all(
        cached == total for cached, total in dry_run(saved(config)).stages.values()
    )  # without class names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat"], "data has 2 classes"),
        ("cat", "a list of names"),
        (["cat", "cat"], "a name of its own"),
        ({"dta": ["a", "b"]}, "mean 'data'"),
    ],
)
def test_class_names_that_do_not_fit_are_refused(config, saved, tmp_path, names, message):
    with pytest.raises(InputError, match=f"class_names.*{message}"):
        dry_run(tmp_path / saved(config | {"class_names": names}))


def test_every_built_in_loss_has_a_description():
    assert {name for name, loss in components("loss").items() if loss.built_in} <= set(LOSSES)
