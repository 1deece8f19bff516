"""What only a real GPU can show. Run these with `pytest -m gpu`."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch import nn

from robustbench_lm import evaluate, measure_margins, registry, run
from robustbench_lm.attacks import descent, fast_copy
from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.evaluation.measures import accuracy
from robustbench_lm.models import build_classifier
from robustbench_lm.models.backends import has_bfloat16
from robustbench_lm.models.checkpoint import load_checkpoint
from robustbench_lm.seeds import seeded
from robustbench_lm.training import Saver, Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

GPU = torch.device("cuda", 0)
LOSSES = sorted(name for name, found in registry.components("loss").items() if found.built_in)


def make_trainer(digits, loss, model="cnn-small", **settings):
    with seeded(0, "initialisation"):
        net = build_classifier(registry.component("model", model).resolve({}), digits.train.input_shape, 10)
    net.fit_normalisation(digits.train.inputs())
    net.to(GPU, memory_format=torch.channels_last)
    built = registry.component("loss", loss).resolve({}).build() if isinstance(loss, str) else loss
    return Trainer(net, built, digits.train.to(GPU), TrainSettings(**settings), seed=0)


def fitted(trainer, steps=300, **options):
    trainer.run(steps, accuracy=lambda model: 0.0, **options)
    return trainer.model.eval()


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        *((loss, "adam") for loss in LOSSES),
        *(("cross-entropy", name) for name in ("adamw", "sgd", "rmsprop", "muon")),
    ],
)
def test_a_step_never_waits_for_the_gpu(digits, loss, optimizer):
    augment = {"shift": 1, "flip": True}
    trainer = make_trainer(
        digits, loss, "resnet18", optimizer=optimizer, grad_clip=1, dropout=0.1, augment=augment
    )
    first, *rest = trainer.staged(trainer.batches(), 3)
    with trainer.training_mode():
        trainer.step(first, 0.5)  # cuDNN times its kernels, and the optimiser makes its state
        with no_waiting():
            losses = [trainer.step(rows, 0.5) for rows in rest]
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("loss", ["cross-entropy", "l-softmax", "large-margin", "trades"])
def test_mixed_precision_learns_as_well_as_float32(digits, loss):
    scores = {}
    for precision in ("auto", "float32"):
        trainer, types = make_trainer(digits, loss, precision=precision), set()
        with trainer.model.net.conv2.register_forward_hook(
            lambda _, __, out, types=types: types.add(out.dtype)
        ):
            model = fitted(trainer)
        assert types == {torch.bfloat16 if precision != "float32" and has_bfloat16(GPU) else torch.float32}
        scores[precision] = accuracy(model, digits.test, 256)
    assert scores["auto"] > max(0.5, scores["float32"] - 0.05)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
def test_adversarial_examples_found_on_the_gpu_hold_on_the_cpu(digits, norm, eps):
    model = fitted(make_trainer(digits, "cross-entropy"))
    on_cpu, x, y = copy.deepcopy(model).cpu(), digits.test.inputs(slice(128)), digits.test.y[:128]
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with torch.autocast("cuda"):
            found = evaluate(model, x, y, norm=norm, eps=eps, suite=["textbook", "standard"])
            margins = measure_margins(model, x, y, norm=norm)
    finally:
        matmul.fp32_precision = before
    assert (found.correct & ~found.robust[0]).any()
    assert (on_cpu(found.adversarial).argmax(1) != y)[~found.robust[0]].all()
    assert (on_cpu(margins.adversarial).argmax(1) != y)[margins.upper.isfinite()].all()
    assert (
        abs(found.robust_accuracy[0] - evaluate(on_cpu, x, y, norm=norm, eps=eps).robust_accuracy[0]) < 0.03
    )


def test_a_wide_batch_finds_as_much_and_its_steps_never_wait(digits, monkeypatch):
    model, x, y = fitted(make_trainer(digits, "cross-entropy")), digits.test.inputs(), digits.test.y
    monkeypatch.setattr(fast_copy, "_WORTH_BFLOAT16", 0)
    narrow, descend = evaluate(model, x, y, eps=0.1), descent.descend

    def without_waiting(*args):
        with no_waiting():
            return descend(*args)

    monkeypatch.setattr(descent, "descend", without_waiting)
    assert (
        evaluate(model, x, y, eps=0.1, batch_size=4096).robust_accuracy[0] < narrow.robust_accuracy[0] + 0.004
    )


def test_an_evaluation_survives_running_out_of_memory(digits):
    class Greedy(nn.Module):
        def forward(self, x):
            if len(x) > 32:
                torch.empty(2 * torch.cuda.mem_get_info(GPU)[1], dtype=torch.uint8, device=GPU)
            return x

    model = fitted(make_trainer(digits, "cross-entropy"))
    x, y = digits.test.inputs(slice(128)), digits.test.y[:128]
    squeezed = evaluate(nn.Sequential(Greedy(), model), x, y, eps=0.1, batch_size=128)
    assert abs(squeezed.robust_accuracy[0] - evaluate(model, x, y, eps=0.1).robust_accuracy[0]) < 0.03


def test_a_resumed_training_continues_the_gpus_random_stream(digits):
    class EveryStep(Saver):
        def due(self):
            return True

    def train(**options):
        draws = []

        def loss(model, x, y, *, progress):
            draws.append(torch.rand((), device=GPU))
            return nn.functional.cross_entropy(model(x), y, reduction="none")

        model = fitted(
            make_trainer(digits, loss, optimizer="sgd", lr=0.01, precision="float32"), 60, **options
        )
        return torch.stack(draws), nn.utils.parameters_to_vector(p.contiguous() for p in model.parameters())

    states = []
    draws, weights = train(saver=EveryStep(states.append))
    later, resumed = train(saved=states[30])
    assert later.equal(draws[31:])
    torch.testing.assert_close(resumed, weights, atol=1e-3, rtol=0)  # GPU kernels add in no fixed order


@pytest.mark.parametrize("loss", ["cross-entropy", "large-margin", "box-margin", "n-fgsm"])
def test_a_deterministic_training_repeats_to_the_bit(digits, loss):
    enlarged = Split(nn.functional.interpolate(digits.train.inputs(), scale_factor=2), digits.train.y)
    settings = {"optimizer": "muon", "deterministic": True, "augment": {"shift": 1, "flip": True}}
    first, second = (
        fitted(make_trainer(replace(digits, train=enlarged), loss, "cnn-fast", **settings), 40).state_dict()
        for _ in range(2)
    )
    assert all(second[name].equal(weight) for name, weight in first.items())


def test_a_study_runs_on_workers_that_share_the_gpus(digits, tmp_path):
    config = {
        "dataset": "digits",
        "methods": ["cross-entropy", "large-margin"],
        "train": {"steps": 200},
        "seeds": [0, 1],
        "evaluate": {"suite": "standard", "threats": {"linf": 0.05}, "examples": 64},
    }
    done = run(config, out=tmp_path / "out", store=tmp_path / "store", device="cuda")
    assert not done.manifest.failures
    assert torch.cuda.get_device_name(GPU) in done.manifest.device
    model = load_checkpoint(next(tmp_path.glob("out/checkpoints/*cross-entropy*seed0*")))
    row = done.results.query("method == 'cross-entropy' and seed == 0 and metric == 'clean_accuracy'")
    assert accuracy(model, digits.test, 256) == pytest.approx(row.value.item(), abs=0.005)


def test_an_lstm_is_attacked_in_eval_mode():
    class Sequence(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    torch.manual_seed(0)
    model, x = Sequence(5, 3, batch_first=True).cuda(), torch.rand(50, 6, 5, device="cuda")
    result = evaluate(model, x, model(x).argmax(1), eps=0.5)
    assert result.backward_passes and result.robust_accuracy[0] < 1
