import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer

from robustbench_lm.data.files import files
from robustbench_lm.data.label_file import read_labels
from robustbench_lm.data.table import open_table, read_table
from robustbench_lm.errors import InputError

CLEAN = "length,mass,kind\n1.5,1200,cat\n-2.25,30,dog\n0.125,7,cat\n"
SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Animals, by kind\nLabel:,kind,\n\n" + CLEAN,
    "padded": CLEAN.replace("kind", "KIND").replace(",", " , "),
    "pandas index": ",length,mass,kind\n0,1.5,1200,cat\n1,-2.25,30,dog\n2,0.125,7,cat\n",
    "ids": "ID,length,mass,kind\n7,1.5,1200,cat\n8,-2.25,30,dog\n9,0.125,7,cat\n",
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "label's case": CLEAN.replace("1200,cat", "1200,Cat"),
}


def table(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    found = read_table(open_table(table(tmp_path, text), "kind"), "kind", ())
    assert found.x.tolist() == [[1.5, 1200], [-2.25, 30], [0.125, 7]]
    assert (found.y.tolist(), found.names, found.columns) == ([0, 1, 0], ("cat", "dog"), ("length", "mass"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("30", ""), "line 3, column 'mass': the value is missing"),
        (CLEAN.replace("30", "NaN"), "line 3, column 'mass': the value is missing"),
        (CLEAN.replace("30", "inf"), "line 3, column 'mass': 'inf' is not a finite number"),
        (CLEAN.replace("30", "heavy"), "line 3, column 'mass': 'heavy' .* --ignore"),
        (CLEAN.replace("dog", "NA"), "line 3, column 'kind': the label is missing"),
        (CLEAN.replace("dog", "0.37"), "line 3, .* a measurement, not a class"),
        (CLEAN.replace("dog", '"dog'), "line 3, .* quotation mark"),
        (CLEAN.replace("-2.25", "-2,25"), "line 3: 4 cells under 3"),
        (CLEAN.replace("1200", '"1,200"'), r"1,200 \(line 2, column 'mass'\) a comma"),
        ("mass;kind\n1.200;cat\n30;dog\n", r"1.200 \(line 2, column 'mass'\) may hold decimals or thousands"),
        (CLEAN.replace("length", "Mass"), "two columns are named"),
        (CLEAN.replace("kind", "kinds"), "unknown column 'kind'. Did you mean 'kinds'"),
        (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
        ("length,kind\n", "no rows"),
        ("", "empty"),
    ],
)
def test_a_fault_names_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_table(open_table(table(tmp_path, text), "kind"), "kind", ())


def test_a_row_of_totals_is_not_a_class(tmp_path):
    with pytest.raises(InputError, match="line 6: no other row has the label 'Total'"):
        files(path=str(table(tmp_path, "label,a\nx,1\nx,2\ny,3\ny,4\nTotal,10\n")))


def test_only_the_training_table_sets_the_scale(tmp_path):
    train = table(tmp_path, "a,b,c,label\n0,10,5,-1\n4,30,5,1\n2,20,5,1\n")
    test = table(tmp_path, "label,C,B,A\n1.0,5,15,8\n-1,5,30,1\n", "test.csv")
    data = files(path=str(train), test=str(test))
    assert data.train.x.tolist() == [[0, 0, 0], [1, 1, 0], [0.5, 0.5, 0]]
    assert data.test.x.tolist() == [[1, 0.25, 0], [0.25, 1, 0]]
    assert (data.classes, data.test.y.tolist()) == (("-1", "1"), [1, 0])
    assert "1 of 6 test values" in data.notes[0]


def test_margins_are_in_shares_of_the_training_range(tmp_path, assess, linear_file):
    model = linear_file([[0, 0], [1, 0]], [0, -150])  # "high" from a = 150 up, in the table's own units
    train = table(tmp_path, "a,b,y\n100,0,low\n300,1,high\n", "train.csv")
    test = table(tmp_path, "a,b,y\n110,0,low\n250,1,high\n350,0.5,high\n")
    run = assess(model, test, label="y", classes="low,high", train_data=train, margins=True)
    assert run.examples["margin_upper"].tolist() == pytest.approx([40 / 200, 100 / 200, 200 / 200], rel=2e-3)
    assert "range" in run.manifest.datasets["table"].eps_unit
    raw = assess(model, test, label="y", classes="low,high", bounds=(0, 400), margins=True)
    assert raw.examples["margin_upper"].tolist() == pytest.approx([40, 100, 200], rel=2e-3)


def test_a_label_beyond_the_model_names_its_line(tmp_path, assess, linear_file):
    with pytest.raises(InputError, match=r"line 4: the label 2 .* only 2 classes"):
        assess(linear_file([[0], [1]]), table(tmp_path, "a,label\n1,0\n2,1\n3,2\n"))


def test_breast_cancer_from_table_to_plain_torch(tmp_path, train, assess, run_bench):
    source = load_breast_cancer(as_frame=True)
    frame = source.data.assign(diagnosis=source.target_names[source.target])
    frame.to_csv(tmp_path / "cancer.csv", sep=";", decimal=",")
    trained, checkpoint = train({"path": "cancer.csv", "label": "Diagnosis"})
    metadata = trained.manifest.datasets["cancer"]
    assert (metadata.classes, metadata.input_shape, metadata.train_size) == (
        ["benign", "malignant"],
        [30],
        455,
    )
    assert "training split" in metadata.eps_unit

    assert run_bench("export", checkpoint, "--out", "model.pt2").exit_code == 0
    logits = torch.export.load("model.pt2").module()(torch.tensor(source.data.to_numpy(np.float32)))
    assert (np.array(metadata.classes)[logits.argmax(1)] == frame["diagnosis"]).mean() > 0.95

    # Neither is tested on rows that it was trained on, and the order of the columns does not matter.
    frame[frame.columns[::-1]].to_csv(tmp_path / "reversed.csv", index=False)
    for model in (checkpoint, "model.pt2"):
        again = assess(model, "reversed.csv")
        assert again.manifest.datasets["reversed"].test == metadata.test
        assert again.examples["prediction"].tolist() == trained.examples["prediction"].tolist()


def test_label_files_share_the_reader(tmp_path):
    path = table(tmp_path, "\ufeffNoisy labels\r\n\r\nIndex; Noisy \r\n2;Dog\r\n0;1,0\r\n;\r\n1;cat\r\n")
    assert read_labels(path, "noisy", ["cat", "dog"], np.array([1, 0, 0]))[0].tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="line 2: the label: unknown class '0'"):
        read_labels(table(tmp_path, "noisy\n0\n"), "noisy", ["1", "2"], np.array([0]))
