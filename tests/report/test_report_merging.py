from dataclasses import replace

import pytest
from click.testing import CliRunner
from pandas.testing import assert_frame_equal
from report_fixtures import edited, make_run

from robustbench_lm.cli.report import report
from robustbench_lm.errors import InputError, NotComparableError
from robustbench_lm.report import tabulation
from robustbench_lm.report.caveats import certainty
from robustbench_lm.report.merging import merge
from robustbench_lm.report.view import RunView
from robustbench_lm.results.folder import read_run, write_run
from robustbench_lm.results.schema import table


def small(methods=("plain", "masking"), **changes):
    return make_run(methods, **{"seeds": [0], "extras": False, "threats": {"linf": [0.1]}} | changes)


def merged(*runs):
    return merge(runs, command="run-bench report")


def with_facts(run, **changes):
    return edited(run, datasets={"digits": run.manifest.datasets["digits"].model_copy(update=changes)})


def invoke(*words):
    return CliRunner().invoke(report, list(map(str, words)), catch_exceptions=False)


def test_seeds_merge_into_the_run_that_has_them_all_and_a_shared_one_counts_once():
    both, whole = merged(small(seeds=[0, 1]), small(seeds=[1, 2])), small(seeds=[0, 1, 2])
    assert_frame_equal(both.summary, whole.summary)
    assert_frame_equal(both.comparisons, whole.comparisons)
    assert len(both.examples) == len(whole.examples)
    assert (both.manifest.seeds, both.manifest.warnings) == ([0, 1, 2], whole.manifest.warnings)


def test_methods_and_data_sets_merge_under_the_first_baseline():
    found = merged(small(), small(["wide", "plain"]), small(datasets=["other"], lr=0.1)).manifest
    assert found.methods == ["plain", "masking", "wide"]
    assert list(found.datasets) == ["digits", "other"]


def test_evaluated_models_share_one_leaderboard():
    board, *_ = tabulation.published(
        RunView(merged(small(["plain"], kind="eval"), small(["wide"], kind="eval")))
    )
    assert [board.subject, *(line.name for line in board.lines)] == ["Model", "plain", "wide"]


def test_costs_may_differ_between_copies_of_a_trial():
    run = make_run(["plain"], seeds=[0])
    slower = run.results.assign(value=run.results.value + (run.results.metric == "train_seconds"))
    assert_frame_equal(merged(run, replace(run, results=slower)).results, run.results)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: small(threats={"linf": [8 / 255]}), "0.1 against 8/255"),
        (lambda: with_facts(small(), test="e" * 32), "test data of digits"),
        (lambda: with_facts(small(), sample="e" * 32), "sample of digits"),
        (lambda: with_facts(small(), train="e" * 32), "training data of digits"),
        (lambda: small(seeds=[1], lr=0.1), "methods.plain.train.lr differs: 0.002 against 0.1"),
        (lambda: edited(small(["wide"]), config={"validation": {"fraction": 0.2}}), "validation differs"),
        (
            lambda: small(failed=[("plain", 0)]),
            "seed 0. has two results for clean_accuracy: 0.9.* against failed",
        ),
        (lambda: small(kind="eval"), "run-bench eval"),
    ],
)
def test_what_is_not_comparable_is_refused_by_name(other, named):
    with pytest.raises(NotComparableError, match=named):
        merged(small(), other())


def test_a_merged_run_remembers_each_recipe():
    both = merged(small(), small(datasets=["other"], lr=0.1))
    assert merged(both, small(datasets=["other"], lr=0.1, seeds=[1])).manifest.seeds == [0, 1]
    with pytest.raises(NotComparableError, match="lr differs"):
        merged(both, small(datasets=["other"], seeds=[1]))


def test_seeds_that_were_tuned_to_different_settings_are_not_averaged():
    def tuned(seed, settings):
        run = small(["plain"], seeds=[seed])
        return replace(run, tuning=table("tuning", run.results[:1].assign(settings=settings, chosen=1)))

    assert len(merged(tuned(0, '{"m": 2}'), tuned(1, '{"m": 2}')).tuning) == 1
    with pytest.raises(NotComparableError, match="Tuning chose differently for plain"):
        merged(tuned(0, '{"m": 2}'), tuned(1, '{"m": 4}'))


def test_uneven_seeds_are_owned_up_to():
    study = RunView(merged(small(["plain"], seeds=[0, 1, 2]), small(["wide"], seeds=[0, 1])))
    assert "the 2 to 3 seeds" in certainty(study)
    assert [line.remark for line in tabulation.published(study)[0].lines] == ["", "only 2 seeds"]


def test_two_attack_seeds_of_one_model_are_not_averaged():
    with pytest.raises(NotComparableError, match="different seeds"):
        merged(small(["net"], kind="eval"), small(["net"], kind="eval", seeds=[1]))


@pytest.fixture
def folders(tmp_path):
    for seed in (0, 1):
        write_run(small(seeds=[seed], threats={}), tmp_path / f"seed{seed}")
    return tmp_path / "seed0", tmp_path / "seed1"


def test_the_command_rebuilds_in_place_without_touching_the_results(folders):
    written = (folders[0] / "results.csv").stat().st_mtime_ns
    assert str(folders[0] / "report.html") in invoke(folders[0]).output
    assert (folders[0] / "report.html").is_file()
    assert (folders[0] / "results.csv").stat().st_mtime_ns == written


def test_the_command_writes_a_merged_run_folder(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke(*folders)
    assert read_run("reports/merged").manifest.seeds == [0, 1]
    assert "2 seeds" in (tmp_path / "reports/merged/summary.md").read_text(encoding="utf-8")


def test_the_command_overwrites_neither_a_source_nor_a_strange_folder(folders, tmp_path):
    with pytest.raises(InputError, match="would be overwritten"):
        invoke(*folders, "--out", folders[1])
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        invoke(*folders, "--out", tmp_path)
    with pytest.raises(InputError, match="not a run folder"):
        invoke(tmp_path / "absent")
    assert read_run(folders[1]).manifest.seeds == [1]
    assert (tmp_path / "report.html").read_text() == "mine"


def test_the_command_takes_a_choice_of_methods_their_names_and_deviations(tmp_path):
    run = small(["plain", "a,b", "ours m=2", "ours m=2.5"], seeds=[0, 1, 2], threats={})
    write_run(run, tmp_path)
    invoke(
        tmp_path, "--methods=ours m=2, plain", "--methods=a,b", "--rename=ours m=2=Ours (m=2)", "--deviation"
    )
    tex = (tmp_path / "leaderboard.tex").read_text().split(r"\midrule")[1]
    assert [line.split(" & ")[0] for line in tex.splitlines() if " & " in line] == [
        "Ours (m=2)",
        "plain",
        "a,b",
    ]
    values = 100 * run.results.query("method == 'plain'").value
    assert f"{values.mean():.1f} $\\pm$ {values.std():.1f}" in tex
    text = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert "The run also has ours m=2.5" in text and "--rename 'ours m=2=Ours (m=2)' --deviation" in text
    assert len(read_run(tmp_path).manifest.methods) == 4


def test_bad_options_for_a_paper_are_refused(folders):
    messages = {
        "--methods=plian": "Did you mean 'plain'",
        "--rename=plian=x": "Did you mean 'plain'",
        "--rename=plain": "METHOD=NAME",
        "--rename=plain=masking": "a display name of its own",
        "--rename=plain=": "a display name of its own",
        "--deviation": "at least two seeds",
    }
    for option, message in messages.items():
        with pytest.raises(InputError, match=message):
            invoke(folders[0], option)
