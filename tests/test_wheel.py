import os
import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_has_one_name_and_runs_smoke_in_an_empty_folder(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    site, empty = tmp_path / "site", tmp_path / "empty"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["robustbench_lm"]

    empty.mkdir()
    shorter = [
        "smoke",
        "--workers=1",
        "--set=seeds=0",
        "--set=evaluate.examples=20",
        "--set=evaluate.suite=fast",
    ]
    code = f"import robustbench_lm.cli as cli; print(cli.__file__); cli.main({shorter})"
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=empty, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site))
    assert "large-margin" in (empty / "reports/smoke/report.html").read_text()
