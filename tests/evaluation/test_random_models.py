"""Models that are random at inference, and smoothed ones, against the closed forms of a linear model."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm as normal
from torch import nn

from robustbench_lm import EvaluationError, InputError, evaluate, measure_margins
from robustbench_lm.evaluation import smoothing


@pytest.fixture(scope="module")
def plane():
    """A linear model of two classes, inputs far from the ends of their range, labels, and true L2 distances."""
    torch.manual_seed(0)
    model, x = nn.Linear(8, 2), 0.5 * torch.randn(300, 8)
    gap = model(x).diff()[:, 0].detach()
    return model, x, (gap > 0).long(), gap.abs() / model.weight.detach().diff(dim=0).norm()


WIDE = {"bounds": (-10, 10), "norm": "l2"}


@pytest.mark.parametrize("sigma", [0.05, 0.3])
def test_noise_does_not_change_a_linear_models_robust_accuracy(plane, around, sigma):
    model, x, y, distance = plane
    found = evaluate(around(model, lambda x: x + sigma * torch.randn_like(x)), x, y, eps=0.3, **WIDE)
    assert found.robust_accuracy[0] == pytest.approx((distance > 0.3).numpy().mean(), abs=0.03)
    assert found.robust[0, distance > 0.3].all()  # no attack wins by luck
    assert found.single_draw_accuracy == pytest.approx(normal.cdf(distance / sigma).mean(), abs=0.02)
    assert [(warning.sign, warning.doubts_worst_case) for warning in found.warnings] == [
        ("random-model", False)
    ]


def test_its_margins_are_found_by_the_vote(plane, around):
    model, x, y, distance = plane
    found = measure_margins(around(model, lambda x: x + 0.1 * torch.randn_like(x)), x[:40], y[:40], **WIDE)
    assert 1 <= (found.upper / distance[:40]).median() < 1.08


def resized(x):
    return F.interpolate(F.interpolate(x, random.randint(7, 12), mode="bilinear"), 8, mode="bilinear")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: F.dropout(x, 0.15, training=True),
        resized,
        lambda x: x.lerp(x.roll(1, 3), 0.3) if np.random.rand() < 0.5 else x,
    ],
    ids=["dropout", "resize", "shift on half of the calls"],
)
def test_an_adversarial_example_fools_most_draws_and_results_repeat(net, sample, around, change):
    (x, y), model, options = (
        (part[:24] for part in sample),
        around(net, change),
        {"suite": "fast", "draws": 4},
    )
    found = evaluate(model, x, y, eps=0.12, **options)
    wrong = torch.stack([model(found.adversarial).argmax(1) != y for _ in range(400)]).float().mean(0)
    broken = found.correct & ~found.robust[0]
    assert (wrong[broken] > 0.5).all()
    assert found.robust.sum() <= evaluate(net, x, y, eps=0.12).robust.sum() + 3
    torch.manual_seed(1)
    assert evaluate(model, x, y, eps=0.12, **options).adversarial.equal(found.adversarial)


def test_a_tie_is_no_success_and_is_reported(plane, around):
    model, x, y, _ = plane
    ignoring = around(model, lambda z: z if random.random() < 0.5 else torch.zeros_like(z) + x[y == 1][0] * 9)
    rows = (y == 1).nonzero()[:40, 0]
    found = evaluate(ignoring, x[rows], y[rows], eps=3, suite="fgsm", draws=2, **WIDE)
    assert found.robust.sum() >= 38 and "close-votes" in [warning.sign for warning in found.warnings]


def test_every_kind_of_threat_judges_by_the_vote(net, sample, around):
    (x, y), noisy = (part[:30] for part in sample), around(net, lambda x: x + 0.02 * torch.randn_like(x))
    for threat, level in (("l0", 1), ("patch", 1), ("rotation", 8), ("contrast", 3)):
        found, bare = (evaluate(model, x, y, threat=threat, eps=level, draws=2) for model in (noisy, net))
        assert (found.robust != bare.robust).sum() <= 1


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda own, shape: torch.randn(shape, generator=own)),
        (np.random.default_rng, lambda own, shape: torch.tensor(own.normal(size=shape)).float()),
        (np.random.RandomState, lambda own, shape: torch.tensor(own.normal(size=shape)).float()),
    ],
)
def test_a_generator_of_its_own_repeats_with_the_seed(plane, around, make, draw):
    def result(own):
        noisy = around(plane[0], lambda x: x + 0.1 * draw(own, x.shape))
        return evaluate(noisy, plane[1][:30], plane[2][:30], eps=0.3, suite="fgsm", **WIDE)

    first, second = result(make()), result(make())
    assert first.single_draw_accuracy == second.single_draw_accuracy < 1 and first.adversarial.equal(
        second.adversarial
    )


def test_noise_that_no_seed_controls_is_refused(plane, around):
    model, x, y, _ = plane
    with pytest.raises(EvaluationError, match="no seed controls"):
        evaluate(around(model, lambda x: x + random.SystemRandom().random()), x, y, eps=0.1, **WIDE)


def test_dropout_that_is_switched_off_is_mentioned(plane):
    model, x, y, _ = plane
    found = evaluate(nn.Sequential(nn.Dropout(0.5), model), x, y, eps=0.1, **WIDE)
    assert "switches off its dropout (1 layer)" in found.notes[0] and found.single_draw_accuracy is None
    assert evaluate(nn.Sequential(nn.Dropout(0.5), model).eval(), x, y, eps=0.1, **WIDE).notes == ()


def test_certified_radii_are_nearly_the_true_distances_and_take_few_draws(plane):
    model, x, y, distance = plane
    found = evaluate(model, x, y, eps=[0.2, 0.5], smooth=0.25, certify=True, suite="fgsm", **WIDE)
    assert found.confidence == 0.999 and (found.radius > distance).sum() <= 2
    truth = [(distance > eps).numpy().mean() for eps in (0.2, 0.5)]
    assert found.certified_accuracy == pytest.approx(truth, abs=0.015)
    assert found.abstained.any() and distance[found.abstained].max() < 0.02
    assert found.forward_passes < 10_000 * len(x)


def test_looking_often_does_not_make_a_radius_wrong_more_often_than_alpha(plane, monkeypatch):
    """Every example lies just inside the asked radius, so that any certificate is a false one."""
    monkeypatch.setattr(smoothing, "SMOOTHING_ALPHA", 0.1)
    model, x, y, distance = plane
    row = int(distance.argsort()[100])
    options = {"smooth": 0.25, "certify": True, "draws": 1024, "suite": "fgsm"}
    found = evaluate(model, x[[row] * 400], y[[row] * 400], eps=1.0001 * distance[row], **options, **WIDE)
    assert 0.005 < (found.radius > distance[row]).float().mean() < 0.1


def test_a_linf_certificate_is_the_largest_cube_in_the_l2_ball(plane):
    model, x, y, distance = plane
    found = evaluate(model, x, y, eps=0.1, smooth=0.25, certify=True, suite="fgsm", bounds=(-10, 10))
    assert found.certified_accuracy[0] == pytest.approx((distance > 0.1 * 8**0.5).numpy().mean(), abs=0.015)


@pytest.mark.parametrize("options", [{"smooth": 0}, {"smooth": "a"}, {"draws": 0}, {"draws": 2.5}])
def test_bad_settings_are_refused(plane, options):
    with pytest.raises(InputError, match=next(iter(options))):
        evaluate(*plane[:3], eps=0.1, **options, **WIDE)


def test_a_study_trains_for_the_noise_that_it_smooths_with(study, tiny, with_report):
    tiny |= {"methods": ["cross-entropy", "gaussian-augmentation"], "regimes": {"train_size": 200}}
    tiny["evaluate"] |= {
        "threats": {"l2": 0.2},
        "smooth": 0.4,
        "certify": True,
        "draws": 300,
        "cells": "clean",
    }
    run = study(tiny)
    assert run.manifest.config["methods"]["gaussian-augmentation"]["sigma"] == 0.4
    means = run.results.groupby(["metric", "train_size"])["value"].mean()
    assert (means["clean_accuracy"] > means["single_draw_accuracy"] + 0.05).all() and len(
        means["clean_accuracy"]
    ) == 2
    assert 0 < means["certified_accuracy"].item() < means["robust_accuracy"].item()
    assert "99.9% confidence" in (run.folder / "summary.md").read_text()
