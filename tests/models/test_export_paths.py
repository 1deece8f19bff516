"""An exported file names no folder of the machine that wrote it."""

from pathlib import Path
from zipfile import ZipFile

import robustbench_lm

PLUGIN = """
from torch import nn
from robustbench_lm import register

@register.model("with-file")
def with_file(*, file: str):
    return lambda shape, classes: nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
"""


def test_an_export_holds_no_absolute_path(run_bench, without_report, tmp_path):
    Path("net.py").write_text(PLUGIN)
    Path("s.yaml").write_text(
        f"plugins: [net.py]\ndataset: digits\nmodel: {{name: with-file, file: '{tmp_path}/net.py'}}\nseeds: 0\n"
        "methods: [cross-entropy]\ntrain: {steps: 5}\nevaluate: {threats: {}, margins: [], measures: []}"
    )
    assert run_bench("run", "s.yaml", "--workers", 1, "--out", "run").exit_code == 0
    (checkpoint,) = Path("run/checkpoints").glob("*.safetensors")
    assert run_bench("export", checkpoint, "--out", "net.pt2", "--plugin", "net.py").exit_code == 0
    with ZipFile("net.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for folder in (tmp_path, Path(robustbench_lm.__file__).parent):
        assert str(folder).encode() not in content
    evaluated = run_bench("eval", "net.pt2", "--data", "digits", "--eps", 0.1, "--suite", "fgsm")
    assert evaluated.exit_code == 0, evaluated.output
