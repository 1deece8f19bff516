"""True float32, and batches that fit in memory."""

from functools import partial

import torch
from torch import nn

from robustbench_lm import evaluate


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
