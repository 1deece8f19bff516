"""Under constraints the attacks find valid rows only, and all that an exhaustive search finds."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from robustbench_lm import InputError, evaluate, measure_margins
from robustbench_lm.threat import get_norm

# A fixed flag, three counts, and one-hot groups of three and four.
HIGH = torch.tensor([1.0, 9, 6, 4, 1, 1, 1, 1, 1, 1, 1])
ROLES = {"fixed": [0], "integer": [1, 2, 3], "categorical": [[4, 5, 6], [7, 8, 9, 10]]}
VALID = {"bounds": (torch.zeros(11), HIGH), **ROLES}
CODES = torch.tensor(list(itertools.product(*map(range, (2, 10, 7, 5, 3, 4)))))
ROWS = torch.cat([CODES[:, :4], F.one_hot(CODES[:, 4]), F.one_hot(CODES[:, 5])], 1).float()
BUDGETS = {"linf": [0.9, 1, 2], "l2": [1, 1.5, 2, 2.5], "l1": [1, 2, 3, 4.5]}


def labels(x):
    score = 0.5 * x[:, 1] - 0.6 * x[:, 2] + (x[:, 3] - 2).abs() + 2 * x[:, 5] * x[:, 0] - 1.5 * x[:, 9]
    return (score > 1.5).long() + (score > 4.5)


@pytest.fixture(scope="module")
def table():
    x = ROWS[torch.randperm(len(ROWS), generator=torch.Generator().manual_seed(0))[:700]]
    return x[:600], x[600:]


@pytest.fixture(scope="module", params=["logistic", "mlp"])
def model(request, table):
    torch.manual_seed(0)
    hidden = [nn.Linear(11, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)]
    net = nn.Sequential(*hidden) if request.param == "mlp" else nn.Linear(11, 3)
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(net(table[0]), labels(table[0])).backward()
        optimizer.step()
    return net


def true_margins(predictions, x, norm):
    """The distance to the closest valid row that is not given the example's label, by trying every one."""
    distance = torch.cdist(x.double(), ROWS.double(), get_norm(norm).p, "donot_use_mm_for_euclid_dist")
    allowed = (x[:, :1] == ROWS[:, 0]) & (predictions != labels(x)[:, None])
    return distance.where(allowed, torch.inf).amin(1)


def assert_valid(points, x):
    assert (points[:, None] == ROWS).all(2).any(1).all()
    assert points[:, 0].equal(x[:, 0])


@pytest.mark.parametrize("norm", BUDGETS)
def test_against_an_exhaustive_search(model, table, norm):
    x, y = table[1][:40], labels(table[1][:40])
    truth = true_margins(model(ROWS).argmax(1), x, norm)
    result = evaluate(model, x, y, norm=norm, eps=BUDGETS[norm], certify=True, **VALID)
    robust = truth > torch.tensor(BUDGETS[norm])[:, None]
    assert (result.robust >= robust).all() and (result.robust != robust).sum(1).max() <= 1
    assert (result.certified <= robust).all() and result.certified.any()
    assert not any(warning.doubts_worst_case for warning in result.warnings)
    assert_valid(result.adversarial, x)

    margins = measure_margins(model, x, y, norm=norm, certify=True, **VALID)
    assert (~margins.upper.isclose(truth.float())).sum() <= 1
    assert (margins.lower <= truth).all()
    assert_valid(margins.adversarial, x)


@pytest.mark.parametrize("labels_only", [False, True])
def test_a_tree(table, labels_only):
    tree = DecisionTreeClassifier(max_depth=6, random_state=0).fit(table[0], labels(table[0]))
    x, predictions = table[1], torch.tensor(tree.predict(ROWS))
    model = (lambda rows: tree.predict(rows)) if labels_only else tree
    result = evaluate(model, x, labels(x), norm="l1", eps=2, **VALID)
    robust = true_margins(predictions, x, "l1") > 2
    assert (result.robust[0] >= robust).all() and (result.robust[0] != robust).sum() <= 1
    assert ("black-box" in {warning.sign for warning in result.warnings}) == labels_only


@pytest.mark.parametrize("norm", BUDGETS)
def test_ranges_and_fixed_features_on_a_linear_model(norm):
    """Only the second feature is of use, once the first has gone as far as its range allows."""
    model = nn.Linear(3, 1)
    model.load_state_dict({"weight": torch.tensor([[10.0, 1, 100]]), "bias": torch.tensor([-1100.0])})
    x, bounds = torch.tensor([[0.1, 1004, 1.0]]), ([0, 500, 0], np.array([1, 2000, 2]))
    margins = measure_margins(model, x, [1], norm=norm, bounds=bounds, fixed=[2], certify=True)
    expected = get_norm(norm).length(torch.tensor([[0.1, 4]]))
    assert margins.lower <= expected <= margins.upper
    assert [margins.lower.item(), margins.upper.item()] == pytest.approx([expected.item()] * 2, rel=0.01)
    budgets = [0.99 * expected.item(), 1.01 * expected.item()]
    assert evaluate(model, x, [1], norm=norm, eps=budgets, bounds=bounds, fixed=[2]).robust_accuracy == [1, 0]


def test_a_range_for_each_channel(net, sample, around):
    model, (x, y) = around(net, before=lambda x: x[:, :1] + x[:, 1:] - 5), sample
    low, high = torch.tensor([0.0, 5]).view(2, 1, 1), torch.tensor([1.0, 5]).view(2, 1, 1)
    result = evaluate(model, torch.cat([x, 5 + 0 * x], 1), y, eps=0.08, bounds=(low, high))
    assert result.robust_accuracy == pytest.approx(evaluate(net, x, y, eps=0.08).robust_accuracy, abs=0.005)


def test_undeclared_columns_get_advice(table):
    x, model = table[1], nn.Linear(11, 3)
    (advice,) = (
        found
        for found in evaluate(model, x, labels(x), eps=0.5, bounds=(0, 9), suite="fgsm").warnings
        if found.sign == "undeclared-columns"
    )
    assert advice.message.endswith("integer=[0, 1, 2, 3], categorical=[[4, 5, 6], [7, 8, 9, 10]]")
    assert not advice.doubts_worst_case


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fixed": [11]}, "fixed: there is no feature 11"),
        ({"fixed": [True, False]}, "expected positions"),
        ({"categorical": [4, 5, 6]}, "at least two features"),
        ({"categorical": [[4, 5]]}, "declared one-hot, and hold 0, 0"),
        ({"categorical": [[4, 5, 6], [6, 7]]}, "6 is in two groups"),
        ({"bounds": (HIGH - 0.5, HIGH.clamp_max(3))}, "lower bound of feature 1, 8.5, is above"),
        ({"bounds": (torch.zeros(3), 9)}, r"the shape \(11,\) of one input"),
        (
            {"bounds": (0, HIGH.index_fill(0, torch.tensor(3), 2))},
            r"feature 3 is \d, outside its bounds \[0, 2\]",
        ),
    ],
)
def test_bad_constraints_are_refused(table, change, message):
    with pytest.raises(InputError, match=message):
        evaluate(nn.Linear(11, 3), table[1], labels(table[1]), eps=1, **VALID | change)
