"""True float32, and batches that fit in memory."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.data import Split
from robustbench_lm.engines import Job
from robustbench_lm.evaluation.context import work_device
from robustbench_lm.evaluation.outputs import described
from robustbench_lm.store import Store


def watched_model(watch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    x = torch.rand(64, 1, 4, 4)
    y = model(x).argmax(1)
    model.register_forward_pre_hook(lambda _, given: watch(given[0]))
    return model, x, y


def test_attacks_run_in_true_float32_whatever_the_caller_set(request):
    matmul, conv, seen = torch.backends.cuda.matmul, torch.backends.cudnn.conv, set()
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    model, x, y = watched_model(
        lambda x: seen.add(
            (matmul.fp32_precision, conv.fp32_precision, torch.is_autocast_enabled("cpu"), x.dtype)
        )
    )
    with torch.autocast("cpu"):
        evaluate(model, x, y, eps=0.02, suite="fgsm")
    assert seen == {("ieee", "ieee", False, torch.float32)}
    assert (matmul.fp32_precision, conv.fp32_precision) == ("tf32", "tf32")


def test_out_of_memory_halves_the_batch_and_goes_on():
    def watch(x):
        if len(x) > 16:
            raise torch.OutOfMemoryError

    model, x, y = watched_model(watch)
    squeezed, small = (evaluate(model, x, y, eps=0.02, batch_size=size) for size in (64, 16))
    assert squeezed.robust.equal(small.robust)
    assert 0 < squeezed.robust_accuracy[0] < 1


def fail_to_allocate():
    torch.empty(2**50)


def fail_on_the_device():
    raise torch.AcceleratorError("CUDA error: out of memory")


@pytest.mark.parametrize("fail", [fail_to_allocate, fail_on_the_device])
def test_every_kind_of_failed_allocation_halves_the_batch(fail):
    model, x, y = watched_model(lambda x: fail() if len(x) > 16 and x.requires_grad else None)
    assert evaluate(model, x, y, eps=0.02).robust.equal(evaluate(model, x, y, eps=0.02, batch_size=16).robust)


def test_a_device_fault_in_validation_is_not_stored(study, tiny, monkeypatch):
    def faulty(*_, **__):
        raise torch.AcceleratorError("CUDA error: unspecified launch failure")

    tiny |= {"seeds": 0, "validation": {}, "tuning": {"metric": "robust_accuracy"}}
    with monkeypatch.context() as patch:
        patch.setattr("robustbench_lm.attacks.descent.descend", faulty)
        assert "launch failure" in study(tiny).manifest.failures[0]["reason"]
    assert not study(tiny).manifest.failures


def test_a_sticky_error_fails_its_job_alone(tmp_path, monkeypatch):
    def sticky(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "empty_cache", sticky)
    outcome = Job(sticky, lambda *_: False, SimpleNamespace(key="a")).do(
        Store.open(tmp_path), torch.device("cuda")
    )
    assert outcome.device_fault and "illegal memory" in outcome.error


def test_a_model_may_set_cudnns_flags_and_mkldnn_is_exact(request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("medium")
    seen, b = set(), torch.backends

    def watch(_):
        with b.cudnn.flags(enabled=False):
            seen.add((b.mkldnn.matmul.fp32_precision, b.mkldnn.conv.fp32_precision, b.cuda.matmul.allow_tf32))

    evaluate(*watched_model(watch), eps=0.02, suite="fgsm")
    assert seen == {("ieee", "ieee", False)}
    assert (torch.get_float32_matmul_precision(), b.cudnn.allow_tf32) == ("medium", True)


@pytest.mark.parametrize(("recurrent", "certify"), [(False, False), (True, False), (False, True)])
def test_cudnn_is_off_for_recurrent_layers_and_for_certificates(recurrent, certify):
    seen = []
    model, x, y = watched_model(lambda _: seen.append(torch.backends.cudnn.enabled))
    model[0].unused = nn.GRU(2, 2) if recurrent else None
    described(model, None, Split(x, y), None)
    probing = len(seen)  # `evaluate` starts with as many calls, which only describe the model
    evaluate(model, x, y, eps=0.02, suite="fgsm", certify=certify)
    # With a certificate the attacks keep it, and the referee, who has the last call, does not.
    assert (any(seen[2 * probing :]), seen[-1]) == (
        not recurrent,
        not (recurrent or certify),
    ) and torch.backends.cudnn.enabled


def test_the_referee_stays_off_a_device_without_float64():
    for kind, expected in (("mps", "cpu"), ("cuda", "cuda")):
        assert work_device(nn.ReLU(), torch.device(kind)).type == expected
