"""What users are told to commit or post names no example, and no file that we write holds an absolute path."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from robustbench_lm.paths import without_absolute_paths

MODEL = """import torch

def build():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({{"weight": torch.tensor([[1.0, -1.0]]), "bias": torch.tensor([{bias}])}})
    return model
"""


def texts(*places):
    files = [file for place in map(Path, places) for file in (place, *place.rglob("*")) if file.is_file()]
    return {str(f): gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files}


def holding(secret, *places):
    return sorted(name for name, content in texts(*places).items() if str(secret).encode() in content)


@pytest.fixture
def home(tmp_path_factory):
    """A folder outside the working directory, with a space in its name."""
    (folder := tmp_path_factory.mktemp("home") / "Jane Doe").mkdir()
    return folder


def test_rows_and_paths_stay_out_of_what_is_shared(run_bench, home):
    a, b = np.random.default_rng(0).uniform(0, 10, (2, 200)).round(3)
    ids = [f"patient-{row}" for row in range(200)]
    pd.DataFrame({"id": ids, "a": a, "b": b, "label": (a > b) * 1}).to_csv(home / "ward7.csv", index=False)
    for name, bias in (("old", 0.0), ("new", 3.0)):
        (home / "net.py").write_text(MODEL.format(bias=bias))
        result = run_bench(
            "eval",
            home / "net.py:build",
            "--data",
            home / "ward7.csv",
            "--eps=0.05",
            "--suite=fgsm",
            "--out",
            home / name,
        )
        assert result.exit_code == 0, result.output
    assert run_bench("baseline", home / "old", "base").exit_code == 0
    checked = run_bench("check", "base", home / "new", "--markdown=comment.md", "--junit=check.xml")
    assert (checked.exit_code, "patient-" in checked.output) == (1, True)
    assert holding("patient-", "base", "comment.md", home / "new/summary.md") == []
    assert holding("ward7", "base", "comment.md") == holding("net.py", "base", "comment.md") == []
    assert holding("Jane", "base", "comment.md", "check.xml", home / "new") == []

    assert all(word in (home / "new/report.html").read_text() for word in ("patient-", "--no-examples"))
    assert run_bench("report", home / "new", "--no-examples", "--out=shared").exit_code == 0
    assert holding("patient-", "shared") == [] and not list(Path("shared/figures").glob("*witnesses*"))
    assert "Adversarial examples" not in Path("shared/report.html").read_text()

    (home / "net.py").write_text("raise KeyError('patient-7')")
    run_bench(
        "eval", home / "net.py:build", "--data", home / "ward7.csv", "--eps=0.05", "--out", home / "new"
    )
    failed = run_bench("check", "base", home / "new", "--markdown=comment.md")
    assert (failed.exit_code, "patient-7" in failed.output) == (3, True)
    assert holding("patient-", "comment.md") == holding("Jane", home / "new") == []


def test_a_study_of_files_holds_no_absolute_path(with_report, train, colours, home, tmp_path):
    run, _ = train({"path": str(colours(count=10).rename(home / "pictures"))}, model="mlp")
    assert holding("Jane", "trained") == holding(tmp_path, "trained") == []
    assert run.training_examples["source"].str.fullmatch(r"(red|green|blue)/\d\.png").all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--data {here}/data/a.npz --eps 8/255", "--data data/a.npz --eps 8/255"),
        ("--data='{home}/a.npz' --out={home}/run", "--data='a.npz' --out=run"),
        ('File "{home}/m.py", line 3', 'File "m.py", line 3'),
        ("{home}/a.csv and/or {here}/b.csv", "a.csv and/or b.csv"),
        ("/m/01g317, https://example.org/tmp/a/b, 1 /2", "/m/01g317, https://example.org/tmp/a/b, 1 /2"),
    ],
)
def test_absolute_paths_become_relative_or_names(text, expected, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert without_absolute_paths(text.format(here=tmp_path, home=home)) == expected
