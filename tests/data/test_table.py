import gzip

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer

from robustbench_lm.data.columns import infer_schema
from robustbench_lm.data.files import ReadOptions, files, read_either
from robustbench_lm.data.label_file import read_labels
from robustbench_lm.data.table import TableOptions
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
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "quoted": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.split()),
}


def table(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


def read(path, label="kind", **options):
    """The examples, and their schema."""
    declared = TableOptions(label, **options)
    examples = read_either(path, "test", ReadOptions(declared))[0]
    return examples, infer_schema(examples, declared)


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    found, schema = read(table(tmp_path, text))
    features = found.frame[[column.name for column, _ in schema.placed()]]
    assert features.equals(pd.DataFrame({"length": [1.5, -2.25, 0.125], "mass": [1200, 30, 7]}))
    assert (found.y.tolist(), found.names) == ([0, 1, 0], ("cat", "dog"))


MIXED = """city,price,rooms,lift,floor,kind
Málaga,0.1,3,True,2,NA
Zürich,,4,False,?,EU
"Besançon, Doubs",1e-3,9007199254740993,TRUE,N/A,NA
NA,7.25,-2,false,1,EU
"two
lines",3,0,True,0,EU
"""


@pytest.mark.parametrize("name", ["utf-8.csv", "cp1252.csv", "utf-16.csv", "a.csv.gz", "a.xlsx", "folder"])
def test_every_kind_of_file_gives_what_pandas_reads(tmp_path, name):
    clean = table(tmp_path, MIXED.replace("9007199254740993", "5") if name == "a.xlsx" else MIXED)
    expected, path = pd.read_csv(clean, na_values="?"), tmp_path / name
    saved = expected.assign(kind=expected["kind"].fillna("NA"))
    if name == "folder":
        pytest.importorskip("pyarrow")
        path.mkdir()
        saved[:2].to_parquet(path / "part-0.parquet", index=False)
        saved[2:].to_parquet(path / "part-1.parquet", index=False)
    elif name == "a.xlsx":
        saved.to_excel(path, startrow=2, index=False)
    else:
        path.write_bytes(gzip.compress(MIXED.encode()) if name == "a.csv.gz" else MIXED.encode(path.stem))
    found, schema = read(path)
    pd.testing.assert_frame_equal(found.frame, expected.drop(columns="kind"), check_exact=True)
    assert (found.names, found.y.tolist()) == (("EU", "NA"), [1, 0, 1, 0, 0])
    assert [c.kind for c in schema.columns] == ["category", "continuous", "whole", "category", "whole"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("30", "heavy"), "line 3, column 'mass': 'heavy' is not a number.* --ignore"),
        (CLEAN.replace("30", "$30"), r"line 3, column 'mass': '\$30' is not a plain number"),
        (CLEAN.replace("dog", ""), "line 3, column 'kind': the label is missing"),
        ("a,kind\n1,0\n2,NA\n3,1\n", "line 3, column 'kind': the label is missing"),
        (CLEAN.replace("dog", "0.37"), "line 3, .* a measurement, not a class"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quotation mark"),
        ('a,b,kind\n1,x,p\n2,"y,q\n3,z,p\n4,w",q\n5,x,p\n', "line 3: a quotation mark .* swallows"),
        (CLEAN.replace("-2.25", "-2,25"), "line 3: 4 cells under 3"),
        ("kind,a,b\nx,1,2\ny,3\n", "line 3: 2 cells under 3"),
        (CLEAN.replace("1200", '"1,200"'), r"1,200 \(line 2, column 'mass'\) a comma"),
        ("mass;kind\n1.200;cat\n30;dog\n", r"1.200 \(line 2, column 'mass'\) may hold decimals or thousands"),
        (CLEAN.replace("length", "mass"), "two columns are named"),
        (CLEAN.replace("kind", "kinds"), "unknown column 'kind'. Did you mean 'kinds'"),
        ("day,a,kind\n2024-01-31,1,x\n2024-02-01,2,y\n", "the column 'day' holds dates"),
        ("day,a,kind\n31/01/2024 10:00,1,x\n1/2/2024 9:30,2,y\n", "the column 'day' holds dates"),
        (CLEAN.partition("\n")[2], "no header: line 1 holds values"),
        ("low,high,good\nlow,low,bad\nhigh,high,good\n", "no header"),
        (b"\x89PNG\0\0\x81", "not text"),
        ("length,kind\n", "no rows"),
        ("", "empty"),
    ],
)
def test_a_fault_names_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(table(tmp_path, text))


def test_types_come_from_the_rows_unless_they_are_declared(tmp_path):
    rows = pd.DataFrame(
        {"name": list("abcdefghijkl"), "month": range(1, 13), "one": 7, "flag": [0, 1, 1] * 4}
    )
    rows = rows.assign(in_a=0, in_b=[1, 0] * 6, in_c=[0, 1] * 6, out=0, day="2024-01-31", kind=[0, 1] * 6)
    rows.to_csv(path := tmp_path / "a.csv", index=False)
    roles = [column.role for column in read(path, fixed=("day",))[1].columns]
    assert roles == ["fixed", "whole", "fixed", "whole", *["one-hot with in_a"] * 3, "fixed", "fixed"]
    schema = read(path, ignore=("day",), continuous=("flag",), categorical=(("Month",),))[1]
    assert (schema.find("flag").kind, schema.find("month").categories) == ("continuous", tuple(range(1, 13)))


def test_a_column_may_divide_the_rows(tmp_path):
    text = "a,split,label\n1,train,x\n2,test,y\n3,Train,y\n4,val,x\n5,test,x\n"
    data = files(path=str(table(tmp_path, text)))
    assert (data.train.x.tolist(), data.test.x.tolist()) == ([[0], [1]], [[0.5], [2]])


def test_a_row_of_totals_is_not_a_class(tmp_path):
    with pytest.raises(InputError, match="line 6: no other row has the label 'Total'"):
        files(path=str(table(tmp_path, "label,a\nx,1\nx,2\ny,3\ny,4\nTotal,10\n")))


def test_only_the_training_table_sets_the_scale(tmp_path):
    train = table(tmp_path, "a,b,c,label\n0,10,5,-1\n4,30,5,1\n2,20,5,1\n")
    test = table(tmp_path, "label,C,B,A\n1.0,5,15,8\n-1,5,30,1\n", "test.csv")
    data = files(path=str(train), test=str(test))
    assert data.train.x.tolist() == [[0, 0, 0], [1, 1, 0], [0.5, 0.5, 0]]
    assert data.test.x.tolist() == [[2, 0.25, 0], [0.25, 1, 0]]
    assert (data.classes, data.test.y.tolist()) == (("-1", "1"), [1, 0])


def test_a_study_fills_missing_values_from_the_training_split_and_holds_them_still(tmp_path):
    train = table(tmp_path, "a,b,label\n0,u,x\n4,u,y\n,u,y\n2,v,x\n")
    data = files(path=str(train), test=str(table(tmp_path, "a,b,label\n,u,x\n2,,y\n2,new,y\n", "test.csv")))
    assert data.test.x.flatten().tolist() == pytest.approx([0.5, 1, 0, 0.5, 0.75, 0.25, 0.5, 0.75, 0.25])
    low, high = data.constraints.box(data.test.x)
    assert (low == high).tolist() == [[True, False, False], [False, True, True], [False, True, True]]
    assert "4 values are missing" in data.notes[0]


def test_margins_are_in_shares_of_the_training_range(tmp_path, assess, linear_file):
    model = linear_file([[0, 0], [1, 0]], [0, -150])  # "high" from a = 150 up, in the table's own units
    train = table(tmp_path, "a,b,y\n100,0,low\n300,1,high\n", "train.csv")
    test = table(tmp_path, "a,b,y\n110,0,low\n250,1,high\n350,0.5,high\n")
    run = assess(
        model, test, label="y", classes="low,high", train_data=train, continuous=("a",), margins=True
    )
    assert run.examples["margin_upper"].tolist() == pytest.approx([40 / 200, 100 / 200, 200 / 200], rel=2e-3)
    assert "range" in run.manifest.datasets["table"].eps_unit
    raw = assess(model, test, label="y", classes="low,high", bounds=(0, 400), continuous=("a",), margins=True)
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
        assert again.examples["content"].tolist() == trained.examples["content"].tolist()
        assert again.examples["prediction"].tolist() == trained.examples["prediction"].tolist()


def test_label_files_share_the_reader(tmp_path):
    path = table(tmp_path, "\ufeffNoisy labels\r\n\r\nIndex; Noisy \r\n2;Dog\r\n0;1,0\r\n;\r\n1;cat\r\n")
    assert read_labels(path, "noisy", ["cat", "dog"], np.array([1, 0, 0]))[0].tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="line 2: the label: unknown class '0'"):
        read_labels(table(tmp_path, "noisy\n0\n"), "noisy", ["1", "2"], np.array([0]))
