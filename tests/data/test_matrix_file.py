"""A transition matrix, as programs and people save one."""

import numpy as np
import pandas as pd
import pytest

from robustbench_lm import InputError
from robustbench_lm.data.matrix_file import read_matrix
from robustbench_lm.registry import component

MATRIX = np.array([[0.7, 0.3, 0], [0, 1, 0], [0.125, 0.25, 0.625]])
NAMES = ["cat", "dog", "sea lion"]
NAMED = pd.DataFrame(MATRIX, NAMES, NAMES)
WRITERS = {
    "pandas": lambda path: pd.DataFrame(MATRIX).to_csv(path),
    "no index": lambda path: pd.DataFrame(MATRIX).to_csv(path, index=False),
    "no header": lambda path: pd.DataFrame(MATRIX).to_csv(path, header=False),
    "bare": lambda path: np.savetxt(path, MATRIX, delimiter=","),
    "numpy": lambda path: np.savetxt(path, MATRIX),
    "names": lambda path: NAMED.to_csv(path, index_label="true \\ given"),
    "shuffled": lambda path: NAMED.iloc[[2, 0, 1], [1, 2, 0]].to_csv(path, sep="\t"),
    "shuffled header alone": lambda path: NAMED.iloc[[2, 0, 1], [2, 0, 1]].to_csv(path, index=False),
    "german": lambda path: NAMED.to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "german bare": lambda path: NAMED.to_csv(path, sep=";", decimal=",", header=False, index=False),
    "R": lambda path: path.write_text('"","V1","V2","V3"\n"1",0.7,0.3,0\n"2",0,1,0\n"3",0.125,0.25,0.625\n'),
    "sheet": lambda path: path.write_text(
        ",Noise,,,,\n,,,,,\n,,Cat,Dog,Sea lion,\n"
        ",Cat,70%,30%,0%,\n,Dog,0%,100%,0%,\n,Sea lion,12.5%,25%,62.5%,\n,,,,,\n"
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_layout_gives_the_same_matrix(writer, tmp_path):
    WRITERS[writer](tmp_path / "matrix.csv")
    assert np.array_equal(read_matrix(tmp_path / "matrix.csv", NAMES), MATRIX)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("0.9,0.1\n0.1,0.9", "expected 3 rows of 3 numbers.*2 rows, with 2 cells"),
        ("1,0,0,0\n0,1,0,0\n0,0,1,0\n0,0,0,1", "expected 3 rows of 3 numbers"),
        ("1,0,0\n0,1,0\n0,1,0\n0,1,0\n0,0,1", "expected 3 rows of 3 numbers"),
        (",0,1,2\n0,1,0,0\n1,0,1,0", "expected 3 rows of 3 numbers"),
        ("cat,dog,seal\n1,0,0\n0,1,0\n0,0,1", "unknown class 'seal'"),
        ("1,0,0\n0,1,\n0,0,1", "line 2: a cell is empty"),
        ("1,0,0\n0,one,0\n0,0,1", "line 2: 'one' is not a number"),
        ("1,0,0\n0,nan,0\n0,0,1", "row 2, column 2 is nan"),
        ("1.5,-0.5,0\n0,1,0\n0,0,1", "row 1, column 2 is -0.5"),
        ("0.7,0,0\n0.3,1,0\n0,0,1", "transpose"),
        ("9,1,0\n0,10,0\n0,0,10", "row 1 adds up to 10.*Divide counts"),
    ],
)
def test_a_bad_matrix_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "matrix.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        component("regime", "transition").resolve({"matrix": read_matrix(tmp_path / "matrix.csv", NAMES)})
