import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from robustbench_lm import evaluate, measure_margins
from robustbench_lm.data.files import files
from robustbench_lm.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 6, 5), dtype=np.uint8)
Y = np.arange(10) % 2


def archive(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return str(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS.transpose(0, 2, 3, 1), PIXELS),
        (PIXELS.transpose(0, 2, 3, 1) / 255, PIXELS),
        ((PIXELS / 255).astype(">f4"), PIXELS),
        (PIXELS[:, 0], PIXELS[:, :1]),
        (PIXELS[:, 0, :, :, None], PIXELS[:, :1]),
    ],
)
def test_every_layout_gives_the_same_images(tmp_path, stored, expected):
    data = files(path=archive(tmp_path, X_train=stored, y_train=Y[:, None], X_test=stored[:4], y_test=Y[:4]))
    torch.testing.assert_close(data.train.inputs(), torch.from_numpy(expected) / 255)
    assert (data.train.y.tolist(), len(data.test)) == (Y.tolist(), 4)


def test_one_set_of_features_with_text_labels_is_split_and_scaled(tmp_path):
    data = files(path=archive(tmp_path, x=np.arange(20.0).reshape(10, 2), y=np.array(["no", "yes"])[Y]))
    assert (data.classes, len(data.train), sorted(data.test.y.tolist())) == (("no", "yes"), 8, [0, 1])
    assert [bound.tolist() for bound in data.train.x.aminmax(dim=0)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}] * 10), "y": Y}, "Python objects are refused"),
        ({"x": PIXELS.astype(float), "y": Y}, "Divide pixels by 255"),
        ({"x": np.where(np.arange(10) == 7, np.nan, 0.5)[:, None], "y": Y}, "example 7 holds NaN"),
        ({"x": PIXELS, "y": Y[:9]}, "10 inputs and 9 labels"),
        ({"a": PIXELS, "b": Y}, "found a, b"),
    ],
)
def test_bad_archives(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        files(path=archive(tmp_path, **arrays))


def test_the_digits_are_scikit_learns(digits):
    source = load_digits()
    rows = [
        [*x.flatten().mul(16).tolist(), int(y)]
        for s in (digits.train, digits.test)
        for x, y in zip(s.x, s.y, strict=True)
    ]
    assert sorted(rows) == sorted(np.c_[source.data, source.target].tolist())


def test_a_dataset_gives_what_its_tensors_give():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    x, y = torch.tensor([[0.6, 0.4], [0.2, 0.8], [0.5, 0.9]]), torch.tensor([0, 1, 0])
    for given in ((x.numpy(), y.tolist()), (TensorDataset(x, y),)):
        assert evaluate(model, *given, eps=0.2).robust.tolist() == [[False, True, False]]
        margins = measure_margins(model, *given, norm="linf")
        assert margins.upper.tolist() == pytest.approx([0.1, 0.3, 0], abs=1e-3)


def test_bad_datasets_name_the_item():
    class Augmented(TensorDataset):
        def __getitem__(self, row):
            return torch.rand(2), 0

    x, y, model = torch.tensor([[0.5, 0.5], [-2.0, 1.0]]), torch.tensor([0, 1]), nn.Linear(2, 2)
    for dataset, message in [
        (TensorDataset(x, y), "item 1 of the Dataset: the inputs range from -2"),
        (Augmented(x), "take the random transforms out"),
        (TensorDataset(x), r"expected \(input, label\)"),
        (DataLoader(TensorDataset(x, y)), "loader.dataset"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(model, dataset, eps=0.1)
