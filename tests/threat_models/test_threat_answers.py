"""The threats against closed forms, exhaustive searches and other libraries."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torchvision.transforms import functional as vision

from robustbench_lm import evaluate
from robustbench_lm.registry import component
from robustbench_lm.threat_models import Space, build_threat

CORRUPTIONS = component("threat", "corruptions").factory.members


def corrupted(name, x, severity):
    threat = build_threat(component("threat", name).resolve({}), Space(x.shape[1:]))
    return threat.apply(x, torch.full((len(x),), severity)).clamp(0, 1)


@pytest.fixture(scope="module")
def linear():
    """A linear model of colour images, its inputs, and for each class the margin and each pixel's largest fall."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(3 * 9 * 12, 6)), torch.rand(300, 3, 9, 12)
    model[1].weight.data.normal_()
    logits = model(x).detach()
    y, weight = logits.argmax(1), model[1].weight.detach().view(6, 3, 9, 12)
    slope = weight[y, None] - weight
    fall = (slope * (x[:, None] - (slope < 0).float())).sum(2)
    return model, x, y, (logits.amax(1, keepdim=True) - logits).scatter(1, y[:, None], torch.inf), fall


def as_function(model):
    return lambda x: model(torch.as_tensor(x)).detach().numpy()


def test_l0_is_exact_on_a_linear_model(linear):
    model, x, y, margin, fall = linear
    truth = [(margin > fall.flatten(2).topk(k).values.sum(2)).all(1) for k in (1, 2, 3)]
    assert 0 < truth[2].sum() < truth[0].sum() < len(x)
    assert evaluate(model, x, y, threat="l0", eps=[1, 2, 3]).robust.equal(torch.stack(truth))


def test_a_patch_is_exact_on_a_linear_model(linear):
    model, x, y, margin, fall = linear
    truth = [
        (margin > F.avg_pool2d(fall, side, 1, divisor_override=1).amax((2, 3))).all(1) for side in (1, 2)
    ]
    assert truth[1].any()
    assert evaluate(model, x, y, threat="patch", eps=[1, 2]).robust.equal(torch.stack(truth))
    blind = evaluate(as_function(model), x[:100], y[:100], threat="patch", eps=2)
    assert (blind.robust[0] != truth[1][:100]).sum() <= 4
    assert [(warning.sign, warning.threat) for warning in blind.warnings] == [("black-box", "patch")]


def test_l0_needs_no_gradients_to_be_exact_on_rows(digits):
    x, y = digits.test.x.flatten(1).numpy()[:150], digits.test.y.numpy()[:150]
    model = LogisticRegression(max_iter=500).fit(digits.train.x.flatten(1), digits.train.y)
    slope, scores = model.coef_[y, None] - model.coef_, model.decision_function(x)
    fall = np.sort(slope * (x[:, None] - (slope < 0)), 2)[..., -2:].sum(2)
    truth = (scores[np.arange(150), y, None] - scores >= fall).all(1)
    found = evaluate(model, x, y, threat="l0", eps=2)
    assert found.robust[0].tolist() == truth.tolist() and found.warnings == []


@pytest.mark.parametrize("estimator", [LogisticRegression(), GradientBoostingClassifier(n_estimators=15)])
def test_l0_on_a_table_finds_what_trying_every_pair_of_columns_does(estimator):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({f"n{i}": random.integers(0, 9, 200) for i in range(7)})
    rows["city"], rows["age"] = random.choice(["Bern", "Oslo", "Rome"], 200), random.integers(20, 60, 200)
    y = (rows.filter(like="n").sum(axis=1) + 7 * (rows.city == "Oslo") + rows.age / 3 > 50).astype(int)
    steps = make_column_transformer((OneHotEncoder(), ["city"]), remainder=StandardScaler())
    model = make_pipeline(steps, estimator).fit(rows, y)
    found = evaluate(model, rows[:40], y[:40], threat="l0", eps=[1, 2], fixed=["age"], train_data=rows)
    for k, robust in zip((1, 2), found.robust, strict=True):
        tried = [
            rows[:40].assign(**dict(zip(names, values, strict=True)))
            for names in itertools.combinations(rows.columns[:-1], k)
            for values in itertools.product(*(rows[name].unique() for name in names))
        ]
        truth = (model.predict(pd.concat(tried)).reshape(-1, 40) == y[:40].to_numpy()).all(0)
        assert 0 < truth.sum() < 40 and robust.tolist() == truth.tolist()
    assert (found.adversarial != rows[:40]).sum(axis=1).max() == 2
    assert found.adversarial.dtypes.equals(rows.dtypes) and found.adversarial.age.equals(rows.age[:40])


def test_every_shift_is_tried(net, sample):
    x, y = sample
    padded = F.pad(x, (1, 1, 1, 1))
    truth = torch.stack(
        [net(padded[..., i : i + 8, j : j + 8]).argmax(1) == y for i in range(3) for j in range(3)]
    )
    found = evaluate(net, x, y, threat="shift", eps=1)
    assert found.robust[0].equal(truth.all(0)) and found.certified.equal(found.robust)


def test_a_rotation_is_torchvisions_on_a_grid(linear):
    model, x, y, *_ = linear
    turned = (vision.rotate(x, n / 4, vision.InterpolationMode.BILINEAR) for n in range(-12, 13))
    truth = torch.stack([model(each).argmax(1) == y for each in turned]).all(0)
    assert evaluate(model, x, y, threat="rotation", eps=3).robust[0].equal(truth)


def test_a_threat_without_gradients_does_not_doubt_a_black_box(linear):
    model, x, y, *_ = linear
    assert evaluate(as_function(model), x, y, threat="blur", eps=1).warnings == []


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 45, 70), (2, 5, 3)])
def test_an_image_gets_its_corruption_in_any_batch_and_more_of_it_with_severity(name, shape):
    torch.manual_seed(0)
    x = F.interpolate(torch.rand(9, shape[0], 12, 12), shape[1:], mode="bilinear")
    each = [corrupted(name, x, severity) for severity in (1, 3, 5)]
    assert torch.allclose(corrupted(name, x[[7, 2]], 3), each[1][[7, 2]], atol=1e-6)
    damage = [(found - x).square().mean() for found in each]
    assert damage[0] < damage[2] and (shape[1] < 8 or 0 < damage[0] < damage[1] < damage[2])


def test_the_noises_have_their_distributions():
    x = torch.full((200, 1, 32, 32), 0.4) + torch.arange(200).view(-1, 1, 1, 1) * 1e-6
    gaussian, shot, impulse = (corrupted(f"{kind}-noise", x, 3) for kind in ("gaussian", "shot", "impulse"))
    assert (gaussian - x).std() == pytest.approx(0.12, rel=0.02)
    assert (gaussian.mean(0) - 0.4).std() == pytest.approx(0.12 / 200**0.5, rel=0.15)  # each has its own
    assert [(30 * shot).mean(), (30 * shot).var()] == pytest.approx([12, 12], rel=0.03)
    assert [(impulse == end).float().mean() for end in (0, 1)] == pytest.approx([0.03, 0.03], rel=0.08)


def test_blur_is_scipys_and_jpeg_is_pillows():
    x = torch.rand(3, 3, 32, 35)
    assert np.allclose(
        corrupted("blur", x, 4), ndimage.gaussian_filter(x, 1.2, mode="nearest", axes=(2, 3)), atol=1e-4
    )
    x, file = x[:, :, :29], io.BytesIO()
    Image.fromarray((255 * x[1]).round().byte().permute(1, 2, 0).numpy()).save(
        file, "JPEG", quality=25, subsampling=0
    )
    assert vision.to_tensor(Image.open(file)).equal(corrupted("jpeg", x, 3)[1])


def test_the_accuracy_at_a_severity_is_a_plain_loops(net, sample):
    x, y = sample
    right = torch.stack(
        [torch.stack([net(corrupted(n, x, s)).argmax(1) == y for s in (1, 2, 3)]) for n in CORRUPTIONS]
    )
    found = evaluate(net, x, y, threat="corruptions", eps=3, batch_size=7)
    assert found.corrupted_accuracy == pytest.approx([right[:, 2].numpy().mean()])
    assert found.robust_accuracy == pytest.approx([(right.all(1) & found.correct).numpy().mean()])
    assert found.by_threat["blur"][0].equal(right[3].all(0) & found.correct)
