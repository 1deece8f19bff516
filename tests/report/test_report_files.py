import re
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib import pyplot
from report_fixtures import HOSTILE, METHODS, hostile_run, make_run

from robustbench_lm.report import palette, tabulation, write_report
from robustbench_lm.report.plots import budget, curves, gallery, sweeps
from robustbench_lm.report.plots.canvas import Canvas, row_label, theme
from robustbench_lm.report.view import RunView
from robustbench_lm.results.schema import table


def anchors(page):
    return re.findall(r'<(?:section|details class="section") id="(\w+)"', page.read_text(encoding="utf-8"))


def plots(page):
    return dict(
        re.findall(r'aria-label="Plot: ([^"]*)">(<svg.*?</svg>)', page.read_text(encoding="utf-8"), re.DOTALL)
    )


def small_run(**changes):
    return make_run(
        ["plain", "wide"], **{"seeds": [0, 1], "extras": False, "threats": {"linf": [0.1]}} | changes
    )


def test_a_full_run_has_every_section_and_stays_small(full_report):
    assert anchors(full_report) == [
        *("answer", "trust", "leaderboard", "sweeps", "threats", "witnesses", "attacks", "budget"),
        *("methods", "regimes", "audit", "margins", "features", "training", "failures", "reproduce"),
    ]
    assert full_report.stat().st_size < 5_000_000
    figures = {path.stem: path.read_bytes() for path in (full_report.parent / "figures").glob("*.pdf")}
    assert {"accuracy-eps-l2", "accuracy-symmetric-noise", "accuracy-train-size", "witnesses-l2"} <= set(
        figures
    )
    assert {"training-time-linf", "sweep-swept-m", "wrong-labels-memorised-50-label-noise"} <= set(figures)
    assert all(content.startswith(b"%PDF") and b"/Type3" not in content for content in figures.values())


def test_a_section_with_no_data_is_left_out(tmp_path):
    page = write_report(small_run(threats={}), tmp_path)
    assert anchors(page) == ["answer", "trust", "leaderboard", "methods", "reproduce"]
    assert not (tmp_path / "figures").exists()


def test_a_run_in_which_everything_failed_still_has_a_report(tmp_path):
    page = write_report(
        make_run(failed=[(method, seed) for method in METHODS for seed in range(3)]), tmp_path
    )
    assert "Every trial failed" in page.read_text(encoding="utf-8")
    assert "the loss became NaN at step 12" in (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert not plots(page)


def test_names_stay_text_in_plots(full_report):
    drawing = ElementTree.fromstring(plots(full_report)["Measured L2 margins"])
    texts = {node.text for node in drawing.iter("{http://www.w3.org/2000/svg}text")}
    assert set(HOSTILE) - {"a|b"} <= texts  # every seed of that one failed
    assert not any(node.tag.endswith("script") for node in drawing.iter())


def test_names_stay_text_in_markdown(full_report):
    tokens = (
        MarkdownIt().enable("table").parse((full_report.parent / "summary.md").read_text(encoding="utf-8"))
    )
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {
        "text",
        "strong_open",
        "strong_close",
    }
    assert [token.content.strip() for token in tokens if token.type == "html_block"] == [
        "<details><summary>Config</summary>",
        "</details>",
    ]
    assert set(HOSTILE) - {"=1+1", "a|b"} <= {children[0].content for children in inlines if children}


def test_names_stay_text_in_latex(full_report):
    text = (full_report.parent / "leaderboard.tex").read_text(encoding="ascii")
    assert r"\$x\_1\$ & " in text
    assert r"\_hidden \textbackslash{}frac\{ \& 100\% & " in text
    body = text.split(r"\toprule")[1].split(r"\bottomrule")[0]
    assert {len(re.findall(r"(?<!\\)&", line)) for line in body.splitlines() if " \\\\" in line} == {7}
    assert len(re.findall(r"(?<!\\)\{", text)) == len(re.findall(r"(?<!\\)\}", text))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_the_latex_table_compiles(full_report, tmp_path):
    shutil.copy(full_report.parent / "leaderboard.tex", tmp_path)
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    paper += r"\begin{document}\input{leaderboard}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_crossed_regimes_get_a_curve_for_each_noise_and_size():
    cells = [("none", 0.0), ("symmetric", 0.2), ("symmetric", 0.8), ("asymmetric", 0.4), ("file:worst", None)]
    rows = [
        {"dataset": "digits", "model": "mlp", "method": "plain", "seed": 0, "metric": "clean_accuracy"}
        | {"noise_type": kind, "label_noise": rate, "train_size": size, "value": 0.9, "status": "ok"}
        for size in (100, 4000)
        for kind, rate in cells
    ]
    study = RunView(replace(small_run(), results=table("results", rows)))
    with theme():
        charts = curves.against_label_noise(Canvas(study), study.scopes[0])
    assert study.scopes[0].main[2:] == ("none", 0.0, 4000)
    assert {chart.name for chart in charts} == {
        f"accuracy-{kind}-noise{size}" for kind in ("symmetric", "asymmetric") for size in ("", "-100")
    }
    names = [
        (column.name, column.detail.partition(" ")[0])
        for found in tabulation.regime_tables(study, study.scopes[0])
        for column in found.columns
    ]
    assert len(set(names)) == len(rows)
    assert ("Labels from worst", "100") in names


def test_a_method_keeps_its_colour_and_class_in_every_plot(full_report):
    styles = palette.styles(RunView(hostile_run()))
    for title in ("Under L∞ attacks", "Against symmetric label noise", "Training loss"):
        lines = re.findall(r'<g class="(m\d+)"><path [^>]*stroke: (#\w+)', plots(full_report)[title])
        assert set(lines) == {(style.tag, style.colour) for name, style in styles.items() if name != "a|b"}


def test_many_methods_start_with_the_baseline_and_the_best_in_distinct_colours():
    styles = palette.styles(RunView(make_run([f"m{i}" for i in range(19)], seeds=[0], extras=False)))
    shown = {name: style.colour for name, style in styles.items() if style.shown}
    assert {"m0", "m18"} <= set(shown) and "m1" not in shown
    assert len(set(shown.values())) == len(shown) == 6
    assert row_label("large-margin gamma=100 norm=linf") == "large-margin\ngamma=100 norm=linf"


def test_a_sweep_is_a_curve_over_its_number(monkeypatch):
    grid = [f"b k={k} lr={lr}" for k in (1, 2) for lr in ("1e-05", "0.1", "0.001")]
    run = make_run(["a m=4", "a m=1.5", "c layers=all", "c layers=input", *grid], seeds=[0], extras=False)
    study = RunView(run, names={"a m=4": "ours"})
    assert [(found.name, found.setting, list(found.methods)) for found in sweeps.sweeps(study)] == [
        ("b k=1", "lr", [1e-5, 0.001, 0.1]),
        ("b k=2", "lr", [1e-5, 0.001, 0.1]),
        ("a", "m", [1.5, 4]),
    ]
    monkeypatch.setattr(Canvas, "finish", lambda self, ax, *names, **rest: ax)
    wide, _, ax = sweeps.against_setting(Canvas(study), study.scopes[0])
    worst = run.results.query("attack == 'worst_case' and eps == 0.1").set_index("method").value
    assert ax.lines[1].get_ydata().tolist() == (100 * worst[["a m=1.5", "a m=4"]]).tolist()
    assert (wide.get_xscale(), ax.get_xscale()) == ("log", "linear")


def test_the_budget_curve_passes_through_the_leaderboard_and_shows_the_proved_band(monkeypatch):
    run = make_run(["net"], kind="eval", seeds=[0], certified=True, threats={"l2": [1.0]})
    monkeypatch.setattr(Canvas, "finish", lambda self, ax, *names, **rest: ax)
    study = RunView(run)
    (ax,) = budget.against_eps(Canvas(study), study.scopes[0].main)
    attacked, proved, estimated = (np.interp(1.0, *line.get_data()) / 100 for line in ax.lines)
    assert attacked == pytest.approx(run.results.query("attack == 'worst_case'").value.item())
    assert proved == pytest.approx(run.results.query("metric == 'certified_accuracy'").value.item())
    assert estimated == pytest.approx((run.examples.margin_estimate > 1.0).mean())


@pytest.mark.parametrize("shape", [(30,), (5, 7), (1, 8, 8), (2, 8, 8), (3, 224, 224)])
def test_the_gallery_takes_any_input_shape(shape):
    study = RunView(make_run(["net"], kind="eval", seeds=[0], shape=shape))
    with theme():
        found = gallery.galleries(Canvas(study), study.scopes[0].main)[0]
    exhibits = found.rows[0][1]
    assert len(exhibits) == 6 and len(exhibits[0].images) == 3
    assert all(image.startswith(b"\x89PNG") and len(image) < 160_000 for image in exhibits[0].images)


def test_the_gallery_names_examples_and_classes_and_says_what_is_over_the_budget():
    run = make_run(["net"], kind="eval", seeds=[0], threats={"linf": [2 / 255, 4 / 255]})
    examples = run.examples.assign(name=[f"{index}.png" for index in run.examples["index"]])
    examples.loc[:5, "margin_upper"] = np.array([34, 2, 3, 4.01, 1, 1]) / 255
    run.manifest.datasets["digits"].classes[1:3] = ["cat", "dog"]
    study = RunView(replace(run, examples=examples))
    with theme():
        ((_, exhibits),) = gallery.galleries(Canvas(study), study.scopes[0].main)[0].rows
    assert exhibits[0].captions[:2] == ("Clean: cat", "Changed: dog")
    assert [(found.name, found.distance[12:], found.budget) for found in (*exhibits[:2], *exhibits[-2:])] == [
        ("1.png", "2.00/255", "within the budget ε = 2/255"),
        ("2.png", "3.00/255", "within the budget ε = 4/255, but over 2/255"),
        ("0.png", "34.0/255", "over the budget ε = 4/255, 8.5\N{MULTIPLICATION SIGN} as far"),
        ("3.png", "4.01/255", "over the budget ε = 4/255"),
    ]


@pytest.mark.parametrize("margin", [0.0, np.inf, 1.0, None])
def test_degenerate_margins_are_drawn_or_left_out(tmp_path, margin):
    run = make_run(["net"], kind="eval", seeds=[0], threats={"l2": [1.0]})
    examples = table("examples") if margin is None else run.examples.assign(margin_upper=margin)
    found = plots(write_report(replace(run, examples=examples, samples=[]), tmp_path))
    assert "Under L2 attacks" in found
    assert ("Measured L2 margins" in found) == (margin == 1.0)


def test_writing_is_repeatable_and_leaves_matplotlib_as_it_was(tmp_path):
    write_report(small_run(), tmp_path / "first")
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "font.size": 30}):
        before = dict(matplotlib.rcParams.copy())
        write_report(small_run(), tmp_path / "second")
        assert dict(matplotlib.rcParams.copy()) == before
    assert not pyplot.get_fignums()
    for name in ("report.html", "figures/accuracy-eps-linf.pdf"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


def test_stale_figures_go_and_users_files_stay(tmp_path):
    write_report(small_run(), tmp_path)
    figures = tmp_path / "figures"
    (figures / "my-copy.pdf").write_bytes((figures / "accuracy-eps-linf.pdf").read_bytes())
    (figures / "attacks-linf.pdf").write_bytes(b"retouched")
    write_report(small_run(threats={"l2": [1.0]}), tmp_path)
    left = {path.stem for path in figures.glob("*.pdf")}
    assert left == {"accuracy-eps-l2", "attacks-l2", "my-copy", "attacks-linf"}


def test_importing_the_package_or_the_command_loads_nothing_heavy():
    code = (
        "import sys, robustbench_lm.report.escaping, robustbench_lm.cli.report;"
        "print({'matplotlib', 'seaborn', 'jinja2', 'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
