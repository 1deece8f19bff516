"""The manual's commands and snippets run, in a folder with the files that they name, and its links lead somewhere."""

import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_breast_cancer

import robustbench_lm
from robustbench_lm.attacks import load_suite
from robustbench_lm.cli import main
from robustbench_lm.study.dry_run import dry_run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "reports/README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8), torch.nn.Flatten())
"""
SHORTER = ["train.steps=15", "train.lr=0.01", "seeds=[0]", "evaluate.examples=10", "evaluate.suite=fgsm"]
#: Commands with these words need a download, a cluster or the test data, so only their options are checked.
ELSEWHERE = ("timm:", "--scheduler", "/shared/store", "benchmarks/", "paper-")
# The shell parses the block. Each call of run-bench is written down, and no other program runs.
RECORDER = """
run-bench() { printf '%s\\0' "$@" >> calls; echo >> calls; }
make() { :; }; dask() { :; }; python() { :; }; pip() { :; }
SLURM_ARRAY_TASK_ID=1
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page",
        [page for page in PAGES if blocks(page, language)],
        ids=lambda page: str(page.relative_to(ROOT)),
    )


@pytest.fixture
def user(run_bench, monkeypatch, write_named_blocks):
    """A user's folder. Returns a way to run a command there, with studies cut short and no report drawn."""
    monkeypatch.setattr("robustbench_lm.study.publish.write_report", lambda *_: None)
    monkeypatch.setattr("robustbench_lm.report.write_report", lambda _, folder, **options: folder)
    Path("model.py").write_text(MODEL)
    model, x = runpy.run_path("model.py")["build"](), torch.rand(40, 3, 8, 8)
    model[0].bias.data -= model(x).median(0).values  # so that both classes occur
    y = model(x).argmax(1)
    np.savez("test.npz", x=x.numpy(), y=y.numpy())
    save_file(model.state_dict(), "model.safetensors")
    torch.save(model.state_dict(), "weights.pt")
    torch.save({"state_dict": model.state_dict()}, "best.ckpt")
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder := Path("pictures", ["cat", "dog"][label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image.permute(1, 2, 0) * 255)).save(folder / f"{number}.png")
    load_breast_cancer(as_frame=True).frame.rename(columns={"target": "diagnosis"}).to_csv("cancer.csv")
    write_named_blocks(ROOT / "docs/comparing.md")

    def command(*words):
        if words[0] not in main.commands:
            words = (*words, "--workers", "1", *(word for item in SHORTER for word in ("--set", item)))
        result = run_bench(*words)
        assert result.exit_code == 0, f"{words}\n{result.output}"

    command.model, command.x, command.y = model, x, y
    return command


def prepare(user, text):
    """Make what the text takes for granted."""
    small = ["study.yaml", "--set", "regimes={}", "--set", "methods=[cross-entropy]"]
    small += ["--set", "evaluate.margins=[]", "--set", "evaluate.measures=[]"]
    attack = ["eval", "model.py:build", "--data", "test.npz", "--eps", "8/255", "--margins"]
    if "NAME.safetensors" in text or "model.pt2" in text:
        user(*small)
        next(Path("reports/study/checkpoints").glob("*.safetensors")).rename(
            "reports/study/checkpoints/NAME.safetensors"
        )
    for name in ("reports/quick", "reports/seeds-0-2", "reports/seeds-3-4"):
        if name in text:
            user(*small, "--out", name)
    if "checkpoints.yaml" in text:
        for folder in map(Path, ("old", "new")):
            folder.mkdir()
            torch.save(user.model.state_dict(), folder / "seed0.pt")
    if "check baseline" in text:
        user(*attack, "--out", "baseline")
    if 'check("robustness-baseline"' in text:
        user(*attack, "--weights", "weights.pt", "--examples", "1000", "--out", "candidate")
        user("baseline", "candidate", "robustness-baseline")


@pages_with("sh")
def test_the_commands_run(page, user, write_named_blocks):
    write_named_blocks(page)
    for block in blocks(page, "sh"):
        prepare(user, block)
        Path("calls").write_text("")
        subprocess.run(["bash", "-e", "-c", RECORDER + block], check=True)
        calls = [line.split("\0")[:-1] for line in Path("calls").read_text().splitlines()]
        assert bool(calls) == ("run-bench" in block)
        for words in calls:
            if any(sign in word for word in words for sign in ELSEWHERE):
                name, *rest = words if words[0] in main.commands else ["run", *words]
                main.commands[name].make_context(name, rest)
            else:
                user(*words)
        for target in re.findall(r"^make ([\w-]+)", block, re.MULTILINE):
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)


@pages_with("python")
def test_the_snippets_run(page, user):
    for block in blocks(page, "python"):
        code = compile(block, page.name, "exec")
        prepare(user, block)
        names = {
            "model": user.model,
            "x": user.x,
            "y": user.y,
            "torch": torch,
            "robustbench_lm": robustbench_lm,
        }
        names |= {"evaluate": robustbench_lm.evaluate, "measure_margins": robustbench_lm.measure_margins}
        names |= {"dataset": torch.utils.data.TensorDataset(user.x, user.y)}
        if "model.pt2" in block:
            user("export", "reports/study/checkpoints/NAME.safetensors", "--out", "model.pt2")
            names["x"] = user.x[:, :1]
        if named := re.match(r"# (\w+\.py)\n", block):  # a plug-in, which must be in a file
            Path(named[1]).write_text(block)
            user("list", "losses", "--plugin", named[1])
            continue
        exec(code, names)
        for name in re.findall(r"^def (test_\w+)", block, re.MULTILINE):
            names[name]()


def test_the_loop_snippet_trains_and_the_attack_snippet_breaks_some():
    loop, attack = {}, {}
    exec(next(code for code in blocks(ROOT / "docs/comparing.md", "python") if "optimizer" in code), loop)
    exec(blocks(ROOT / "docs/evaluating.md", "python")[0], attack)
    assert all(parameter.grad.any() for parameter in loop["model"].parameters())
    assert attack["e"].robust.tolist() != [[True] * 100] * 2


def test_the_configs_plan_and_the_suite_loads(tmp_path, monkeypatch, write_named_blocks):
    monkeypatch.chdir(tmp_path)
    for page in ("comparing.md", "evaluating.md"):
        write_named_blocks(ROOT / "docs" / page)
    assert dry_run("study.yaml").trials == 4 * 3 * 3
    assert dry_run("tuned.yaml").stages["tuning"] == (0, 8)
    compared = load_suite("suite.yaml").select("linf", "compare")
    assert [entry.name for entry in compared] == ["pgd-100", "momentum"]


def test_the_promised_names_are_those_that_are_exported():
    section = (ROOT / "docs/formats.md").read_text().split("## Python names")[1].split("\n## ")[0]
    for module, listed in re.findall(r"^\| `(robustbench_lm[\w.]*)` \|(.*)\|$", section, re.MULTILINE):
        found, names = __import__(module, fromlist=["*"]), re.findall(r"`(\w+)`", listed)
        assert names and all(getattr(found, name) for name in names)
        if module in ("robustbench_lm", "robustbench_lm.losses"):
            assert sorted(names) == sorted(found.__all__)
    assert "`robustbench_lm`" in section


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
