"""Plug-ins, written as the manual shows them. Each runs in a fresh process, as a user's would."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from robustbench_lm import InputError, register
from robustbench_lm.attacks import load_suite
from robustbench_lm.registry import _components, component
from robustbench_lm.study.dry_run import dry_run

ROOT = Path(__file__).parents[1]


def command(folder, *args, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "robustbench_lm", *args],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manuals_loss_reaches_the_report_through_workers(tmp_path, monkeypatch, write_named_blocks):
    write_named_blocks(ROOT / "docs/plugins.md")
    shorter = ["evaluate.examples=20", "evaluate.suite=fgsm", "evaluate.margins=[]", "evaluate.measures=[]"]
    command(tmp_path, "focal.yaml", "--workers", "2", *(f"--set={item}" for item in shorter))
    assert "focal power=2" in (tmp_path / "reports/focal/report.html").read_text()
    clean = pd.read_csv(tmp_path / "reports/focal/summary.csv").query("metric == 'clean_accuracy'")
    assert len(clean) == 3
    assert (clean["mean"] > 0.9).all()

    def trainings_left():
        cached, total = dry_run("focal.yaml").stages["training"]
        return total - cached

    monkeypatch.chdir(tmp_path)
    assert trainings_left() == 0
    plugin = tmp_path / "focal.py"
    plugin.write_text(plugin.read_text().replace("(1 - p)", "(2 - p)"))
    assert trainings_left() == 6  # its two methods on three seeds, and not the baseline


def test_the_manuals_model_and_data_set_and_the_example_attack(study, tiny, tmp_path, write_named_blocks):
    write_named_blocks(ROOT / "docs/plugins.md")
    tiny |= {
        "plugins": ["parts.py", str(ROOT / "attacks/example_plugin.py")],
        "dataset": "moons",
        "model": "tanh-net",
    }
    tiny["methods"] |= {"margin": {"loss": "large-margin", "gamma": 1}}
    tiny["evaluate"] |= {"suite": ["corners", "race"], "measures": ["features", "layer-margins"]}
    run = study(tiny)
    means = run.summary.query("method == 'plain'").set_index("attack")["mean"]
    assert not run.manifest.failures
    assert means["worst_case"] <= means["corners"] < means.iloc[0]


def test_an_entry_point_is_loaded(tmp_path, write_named_blocks):
    write_named_blocks(ROOT / "docs/plugins.md")
    metadata = tmp_path / "extras-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[robustbench_lm.plugins]\nfocal = focal\n")
    assert "power=2.0" in command(tmp_path, "list", "losses", PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "name"), [("loss", "hinge"), ("loss", "mart"), ("dataset", "digits"), ("attack", "race")]
)
def test_a_plug_in_may_take_the_name_of_a_built_in(kind, name, caplog, monkeypatch):
    ours = component(kind, name).resolve({})
    monkeypatch.setitem(_components, kind, dict(_components[kind]))
    getattr(register, kind)(name)(lambda: None)
    assert not component(kind, name).resolve({}).component.built_in
    assert ours.component.built_in and ours == component(kind, name, built_in=True).resolve({})
    assert f"your {kind} {name!r} is used" in caplog.text


def test_a_shipped_suite_keeps_its_attack_when_a_plug_in_takes_the_name(monkeypatch):
    before = load_suite("standard")
    monkeypatch.setitem(_components, "attack", dict(_components["attack"]))
    register.attack("race")(lambda: "mine")
    assert load_suite("standard") == before and load_suite("race").entries[0].spec.build() == "mine"
    assert all(callable(entry.spec.build()) for entry in load_suite("standard").entries)


def test_a_loss_that_averages_is_refused_before_training(study, tiny):
    register.loss("averaged")(lambda: lambda model, x, y, *, progress: model(x).mean())
    with pytest.raises(InputError, match="one value per example"):
        study(tiny | {"methods": ["averaged"]})
