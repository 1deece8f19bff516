"""A model is scored rightly, or the probe says what is wrong with it and how to mend it."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from robustbench_lm import EvaluationError, InputError, evaluate, measure_margins
from robustbench_lm.attacks import target

Output = namedtuple("Output", "logits features")
OWN = np.random.default_rng(0)


@pytest.fixture(scope="module")
def few(sample):
    return sample[0][:60], sample[1][:60]


@pytest.fixture(scope="module")
def bare(net, few):
    return evaluate(net, *few, eps=0.1)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: {"logits": z, "other": z.flip(1)},
        lambda z: {"scores": z, "loss": z.sum()},
        lambda z: (z, None),
        lambda z: Output(z, z.flip(1)),
        lambda z: z.squeeze(),
    ],
)
def test_the_logits_are_found_in_any_output(net, few, around, bare, after):
    assert evaluate(around(net, after=after), *few, eps=0.1).robust.equal(bare.robust)


def test_two_candidates_for_the_logits_are_not_guessed_between(net, few, around):
    with pytest.raises(InputError, match="tuple with 2 tensors that could be its logits"):
        evaluate(around(net, after=lambda z: (z.flip(1), z)), *few, eps=0.1)


def test_a_model_built_under_inference_mode(net, few, bare):
    with torch.inference_mode():
        built = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
        built.load_state_dict(net.state_dict())
    assert evaluate(built, *few, eps=0.1).robust.equal(bare.robust)
    assert built[1].weight.is_inference()


def test_a_compiled_model(net, few):
    compiled = torch.compile(copy.deepcopy(net), backend="aot_eager")
    assert measure_margins(compiled, *few).upper.equal(measure_margins(net, *few).upper)


@pytest.mark.parametrize("size", [1, 8, 32])
def test_a_fixed_batch_size_is_named(net, few, around, size):
    with pytest.raises(InputError, match=f"takes a batch of {size}, and fails on another"):
        evaluate(around(net, before=lambda x: x.view(size, 64)), *few, eps=0.1)


def test_state_between_calls_gets_no_score(net, few, around):
    last = [0]

    def smoothed(z):
        last[0] = 0.1 * last[0] + z.detach().mean(0) * torch.arange(10) / 10
        return z + last[0]

    calls = []
    for after in (smoothed, lambda z: calls.append(0) or z + 0.01 * len(calls) * torch.arange(10)):
        with pytest.raises(EvaluationError, match="keeps state between calls"):
            evaluate(around(net, after=after), *few, eps=0.1)


def test_batch_statistics_get_no_score(fit, few):
    norm = nn.BatchNorm1d(32, track_running_stats=False)
    model = fit(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 32), norm, nn.ReLU(), nn.Linear(32, 10)), 50
    )
    with pytest.raises(EvaluationError, match=r"depends on the rest of its batch.*track_running_stats"):
        evaluate(model, *few, eps=1e-6)


def reseeding(x):
    torch.manual_seed(0)
    return x + 0.1 * torch.randn_like(x)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "before",
    [
        lambda x: x.roll(1, 3) if torch.rand(()) < 0.5 else x,
        lambda x: x.roll(1, 3) if np.random.rand() < 0.1 else x,
        lambda x: x.roll(1, 3) if OWN.random() < 0.5 else x,
    ],
)
def test_no_attack_on_a_random_model_wins_by_luck(net, few, around, before, seed):
    found = evaluate(around(net, before=before), *few, eps=1e-6, seed=seed, suite="fgsm", draws=2)
    assert found.robust[0].equal(found.correct) and found.warnings[-1].sign == "random-model"


def test_noise_that_goes_with_the_place_in_a_batch_gets_no_score(net, few, around):
    with pytest.raises(EvaluationError, match="seems to seed the random generators"):
        evaluate(around(net, before=reseeding), *few, eps=1e-6)


def test_eval_describes_a_model_once(assess, colours, colour_model, monkeypatch):
    calls, probe = [], target.probe_batches
    monkeypatch.setattr(target, "probe_batches", lambda *given: calls.append(given) or probe(*given))
    assess(colour_model, colours(names="012"))
    assert len(calls) == 1
