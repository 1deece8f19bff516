"""The figures in the findings are those of the published studies, which stay small, portable and up to date."""

import re
import runpy
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

from robustbench_lm import read_run, write_report
from robustbench_lm.results.schema import is_share
from robustbench_lm.results.tables import from_csv

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "reports/published"
STUDIES = sorted(path.parent.name for path in PUBLISHED.glob("*/run.json"))
NUMBER = r"[-+]?\d+\.\d+"
INTERVAL = rf"({NUMBER})†? \(({NUMBER}) to ({NUMBER})\)"


@cache
def published(study, name):
    run = read_run(PUBLISHED / study)
    if name == "correlations":
        return runpy.run_path(ROOT / "reports/margin_correlations.py")[name](run.results).reset_index()
    return getattr(run, name).rename(columns={"difference": "mean"})


def row(study, method, metric="clean_accuracy", **cell):
    return study, {"method": method, "metric": metric} | cell


def attacked(method, eps, attack="worst_case", norm="linf", study="mnist-robustness"):
    return row(study, method, "robust_accuracy", attack=attack, norm=norm, eps=eps)


def noisy(method, metric, rate, kind="symmetric"):
    return row("label-noise", method, metric, label_noise=rate, noise_type=kind)


def swept(method):
    return attacked(method, 1.5, norm="l2", study="large-margin-settings")


def figures(source, *, signed):
    """The mean and the interval of just that row. A sign marks a difference, by default from the study's baseline."""
    study, cell = source
    name = "pairwise" if "baseline" in cell else "comparisons" if signed else "summary"
    rows = published(study, name if "metric" in cell else "correlations")
    (found,) = rows[(rows[list(cell)] == pd.Series(cell)).all(axis=1)].itertuples()
    scale = 100 if is_share(cell.get("metric", "")) else 1
    return [scale * value for value in (found.mean, found.low, found.high)]


def assert_quotes(numbers, source):
    decimals = len(numbers[0].partition(".")[2])
    expected = [round(value, decimals) for value in figures(source, signed=numbers[0][0] in "+-")]
    assert list(map(float, numbers)) == expected[: len(numbers)], source


def tables_and_the_rest(page):
    """The tables that have a row for each method, by the study that is named before each, and the other text."""
    text = (ROOT / page).read_text().replace("\N{MINUS SIGN}", "-")
    tables, pattern = {}, r"^\| method \|.*\n.*\n((?:\|.*\n)+)"
    for table in re.finditer(pattern, text, re.MULTILINE):
        study = [name for name in re.findall(r"`([\w-]+)`", text[: table.start()]) if name in STUDIES][-1]
        lines = [line.strip("| `").split(" | ") for line in table[1].splitlines()]
        tables[study] = {method.strip("`"): cells for method, *cells in lines}
    return tables, re.sub(pattern, "", text, flags=re.MULTILINE)


def columns_under_attack(method):
    in_l2 = [attacked(method, 2, attack, "l2") for attack in ("fgsm", "pgd", "cw", "worst_case")]
    return [row("mnist-robustness", method), attacked(method, 0.1), attacked(method, 8, norm="l1"), *in_l2]


def test_each_figure_under_attack_is_that_of_its_method_and_column():
    for method, cells in tables_and_the_rest("docs/findings.md")[0]["mnist-robustness"].items():
        for cell, source in zip(cells, columns_under_attack(method), strict=True):
            assert_quotes(re.findall(NUMBER, cell), source)


NOISES = [(0.4, "symmetric"), (0.8, "symmetric"), (0.4, "asymmetric"), (0.4, "instance")]
CHECKPOINTS = ["last_accuracy", "selected_accuracy"]


def test_each_accuracy_under_label_noise_is_that_of_its_method_and_column():
    for method, cells in tables_and_the_rest("docs/findings.md")[0]["label-noise"].items():
        for cell, noise in zip(cells, NOISES, strict=True):
            for number, metric in zip(cell.split(", "), CHECKPOINTS, strict=True):
                assert_quotes([number], noisy(method, metric, *noise))


CIFAR_CELLS = [
    *({"noise_type": kind, "train_size": 10000} for kind in ("none", "symmetric", "file:worse_label")),
    *({"train_size": size} for size in (500, 2500)),
]


def against(source, baseline):
    return source[0], source[1] | {"baseline": baseline}


def at_rates(own, other):
    found = attacked(f"large-margin train.lr={own}", 1 / 255, study="cifar10-learning-rate")
    return against(found, f"cross-entropy train.lr={other}")


#: What each of a page's other intervals is said to be, in the order of the page.
SOURCES = {
    "README.md": [
        attacked("large-margin", 0.3, "pgd"),
        *(attacked(method, 0.1) for method in ("box-margin", "adversarial", "dropout-decay")),
    ],
    "docs/findings.md": [
        attacked("large-margin", 2, "cw", "l2"),
        *(against(attacked(method, 0.1), "large-margin") for method in ("adversarial", "cross-lipschitz")),
        *(swept(f"paper layers={layers}") for layers in ("input", "all")),
        *(swept(f"all-layers gamma={gamma}") for gamma in (1, 100)),
        swept("exact gamma=2"),
        *(row("cifar100-claims", f"large-margin top_k={k}") for k in (1, 99)),
        *(
            against(swept(f"{net} denominator=exact"), f"{net} denominator=constant")
            for net in ("relu", "gelu")
        ),
        *(row("l-softmax-settings", m) for m in ("l-softmax m=1.5", "l-softmax m=8", "no-floor m=4")),
        *(row("l-softmax-nets", "l-softmax", model=model) for model in ("linear", "mlp", "cnn-small")),
        *(
            row("l-softmax-settings", "l-softmax m=2", baseline=b)
            for b in ("weight-decay", "dropout", "hinge")
        ),
        row("l-softmax-settings", "undecayed-head", baseline="l-softmax m=4"),
        row("cifar100-claims", "l-softmax"),
        row("cifar100-pairs", "l-softmax", "verification_accuracy"),
        *(("mnist-robustness", {"threat": threat}) for threat in ("patch", "rotation", "l0", "corruptions")),
        against(attacked("n-fgsm", 0.1), "box-margin"),
        *(
            against(attacked(method, 0.05, study="fashion-mnist-robustness"), "dropout-decay")
            for method in ("large-margin", "large-margin-exact")
        ),
        *(noisy("n-fgsm", metric, 0.8) for metric in CHECKPOINTS),
        *(noisy("cross-entropy", "wrong_label_auc", *NOISES[at]) for at in (0, 2)),
        *(
            row("cifar10-claims", method, "last_accuracy", **cell)
            for cell in CIFAR_CELLS
            for method in ("l-softmax", "large-margin")
        ),
        *map(at_rates, (0.08, 0.08, 0.04), (0.04, 0.08, 0.04)),
        row("label-noise", "large-margin", train_size=60000),
        row("l-softmax-settings", "hinge", baseline="weight-decay"),
        *(noisy("large-margin", metric, 0.8) for metric in CHECKPOINTS),
        *(row("mnist-68", method, train_size=68) for method in ("large-margin", "large-margin-exact")),
        attacked("large-margin", 0.3, "pgd"),
        *(attacked(method, 0.3, "transfer") for method in ("large-margin", "cross-entropy")),
        *(row("mnist-robustness", method, "angular_margin") for method in ("l-softmax", "cross-entropy")),
    ],
}


@pytest.mark.parametrize("page", SOURCES)
def test_every_other_interval_is_that_of_what_the_text_names(page):
    for numbers, source in zip(
        re.findall(INTERVAL, tables_and_the_rest(page)[1]), SOURCES[page], strict=True
    ):
        assert_quotes(numbers, source)


def test_the_published_files_are_small_and_name_no_local_path():
    files = [file for file in PUBLISHED.glob("*/*") if file.is_file()]
    assert 0 < sum(file.stat().st_size for file in files) < 15e6
    local = re.compile(rb"[\s'\"](/home|/root|/tmp|/usr|/work)/")
    assert [file for file in files if local.search(file.read_bytes())] == []


def without_drawing(page):
    """The page with only the words of its pictures, whose geometry depends on the fonts and on matplotlib."""

    def words(svg):
        return " ".join(re.findall(r">([^<>]*[a-z]{3}[^<>]*)</text>", svg[0]))

    text = re.sub(r"<svg.*?</svg>", words, page.read_text("utf-8"), flags=re.DOTALL)
    return re.sub(r"data:image/png;base64,[^\"]*", "", text).splitlines()


@pytest.mark.parametrize("study", STUDIES)
def test_a_published_page_is_what_the_code_makes(study, tmp_path):
    folder = PUBLISHED / study
    run = read_run(folder)
    write_report(run, tmp_path)
    for name in ("summary.md", "report.html"):
        assert without_drawing(tmp_path / name) == without_drawing(folder / name), "run `make pages`"
    for name in ("summary", "comparisons"):
        path = folder / f"{name}.csv"
        tables = from_csv(path.read_bytes(), name, path), getattr(run, name)
        pd.testing.assert_frame_equal(
            *(table.dropna(axis=1, how="all").fillna(float("nan")) for table in tables)
        )
