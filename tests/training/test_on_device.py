"""What can be shown about GPUs without one.

A meta tensor has no values, so whatever would wait for a GPU (`item`, `nonzero`, a mask as an index, a copy to
the host) raises on it. `Strict` adds what meta tensors let pass: a tensor that is left on the host.
"""

import copy
import threading
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robustbench_lm import InputError, registry
from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.data.stream import Stream
from robustbench_lm.losses import cross_entropy
from robustbench_lm.models import build_classifier, head_of
from robustbench_lm.models.loss_hooks import LabelCounts
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.training import Trainer
from robustbench_lm.training.precision import arithmetic, chosen_precision
from robustbench_lm.training.probe import Usage

LOSSES = sorted(name for name, found in registry.components("loss").items() if found.built_in)
GPU = torch.device("cuda", 0)


class Strict(TorchDispatchMode):
    """Notes each operation, and refuses one that takes an array from the host to the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        assert len({t.device for t in tensors if t.ndim}) <= 1, f"{func} mixes devices"
        self.calls.append((func.overloadpacket.__name__, {t.dtype for t in tensors if t.is_floating_point()}))
        return result


def trainer_on(device, loss, model="cnn-small", **settings):
    net = build_classifier(registry.component("model", model).resolve({}), (3, 8, 8), 4)
    data = Split(torch.randint(256, (32, 3, 8, 8), dtype=torch.uint8), torch.arange(32) % 4)
    net = net.to(device, memory_format=torch.channels_last)
    told = {
        "labels": LabelCounts.of(data.y, 4, 0.25),
        "usage": Usage("model"),
    }  # so that margins are recorded
    return Trainer(net, loss, data.to(device), TrainSettings(batch_size=8, **settings), seed=0, **told)


def build(name, **settings):
    found = registry.component("loss", name)
    few = {"steps": 2} if "steps" in found.schema.model_fields else {}
    return found.resolve(few | settings).build()


def one_step_on_meta(loss):
    # torch has no fused optimiser for meta tensors; `test_optimisers_are_fused` covers those.
    augment = {"shift": 1, "flip": True}
    trainer = trainer_on("meta", loss, optimizer="rmsprop", grad_clip=1, dropout=0.1, augment=augment)
    rows = next(trainer.staged(trainer.batches(), 1))
    # Meta tensors have no autocast for a loss to switch off.
    with trainer.training_mode(), Strict(), patch("torch.autocast"):
        return trainer.step(rows, 0.5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in LOSSES),
        ("large-margin", {"denominator": "exact"}),
        ("mma", {"norm": "l2"}),
        *((name, {"other_norms": {"l2": 1, "l1": 5}}) for name in ("box-margin", "n-fgsm")),
    ],
)
def test_a_step_stays_on_the_device_and_never_waits_for_it(name, settings):
    assert one_step_on_meta(build(name, **settings)).is_meta


@pytest.mark.parametrize(
    "fault",
    [lambda v: v * v.max().item(), lambda v: v * v[v > 0].mean(), lambda v: v * torch.ones(8).to(v.device)],
)
def test_the_check_above_can_fail(fault):
    with pytest.raises((RuntimeError, NotImplementedError, AssertionError), match=r"(?i)meta|mixes devices"):
        one_step_on_meta(lambda model, x, y, *, progress: fault(cross_entropy()(model, x, y)))


def test_batches_of_many_epochs_go_to_the_device_together():
    trainer = trainer_on("meta", cross_entropy())
    batches = list(trainer.staged(trainer.batches(), 100))
    assert len(batches) == 100
    assert all(batch._base is batches[0]._base is not None for batch in batches)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_optimisers_are_fused(optimizer):
    trainer = trainer_on("cpu", cross_entropy(), optimizer=optimizer)
    with Strict() as seen:
        trainer.step(torch.arange(8), 0.5)
    names = [name for name, _ in seen.calls]
    assert names.count(f"_fused_{optimizer}_") == 1
    assert "_local_scalar_dense" not in names


@pytest.mark.parametrize("name", LOSSES)
def test_mixed_precision_covers_the_body_and_spares_the_margins(name):
    trainer, heads = trainer_on("cpu", build(name), precision="bfloat16"), []
    head_of(trainer.model).register_forward_hook(
        lambda _, given, out: heads.extend([given[0].dtype, out.dtype])
    )
    with trainer.training_mode(), Strict() as seen:
        loss = trainer.step(torch.arange(8), 0.5)
    assert set().union(*(types for name, types in seen.calls if name == "convolution")) == {torch.bfloat16}
    assert {*heads, loss.dtype, *(p.dtype for p in trainer.parameters)} == {torch.float32}
    assert loss.isfinite() and all(p.isfinite().all() for p in trainer.parameters)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_autocast_ends_with_an_interrupted_call(error):
    class Failing(nn.Linear):
        def forward(self, x):
            raise error

    model = nn.Sequential(Failing(2, 2))
    with pytest.raises(error), arithmetic(model, "bfloat16", torch.device("cpu")):
        model(torch.ones(1, 2))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_trains_in_bfloat16_if_it_has_that_type_and_the_work_is_large(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    cases = (nn.Conv2d(1, 1, 1), 64 * 784), (nn.Conv2d(1, 1, 1), 64 * 64), (nn.Linear(1, 1), 64 * 784)
    chosen = [chosen_precision("auto", model, values, torch.device("cpu")) for model, values in cases]
    assert chosen == ["bfloat16" if native else "float32", "float32", "float32"]


def test_precision_follows_the_gpu(monkeypatch):
    def is_mixed(name, device):
        return chosen_precision(name, nn.Identity(), 1, device) == "bfloat16"

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert [is_mixed(name, GPU) for name in ("auto", "bfloat16", "float32")] == [True, True, False]
    with arithmetic(nn.Identity(), "float32", GPU):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert not is_mixed("auto", GPU)
    with pytest.raises(InputError, match="no bfloat16"):
        is_mixed("bfloat16", GPU)


def test_a_deterministic_training_asks_torch_for_it_and_puts_the_switches_back():
    def switches():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    for deterministic in (False, True):
        with trainer_on("cpu", cross_entropy(), deterministic=deterministic).training_mode():
            assert switches() == (deterministic, not deterministic)
        assert switches() == (False, False)


def test_only_a_deterministic_training_has_a_new_key():
    plain, off, on = TrainSettings(), TrainSettings(deterministic=False), TrainSettings(deterministic=True)
    assert content_key(plain) == content_key(off) != content_key(on)
    assert "deterministic" not in off.model_dump()


class Files:
    """Images that note which thread reads them."""

    def __init__(self, pixels, thread_safe):
        self.pixels, self.shape, self.thread_safe = pixels, tuple(pixels.shape[1:]), thread_safe
        self.readers, self.reads = set(), threading.Semaphore(0)

    def read(self, rows):
        self.readers.add(threading.current_thread())
        self.reads.release()
        return list(self.pixels[rows])


@pytest.mark.parametrize("thread_safe", [True, False])
def test_files_are_read_ahead_and_train_the_same_model(thread_safe):
    with seeded(0, "test"):
        plain = trainer_on("cpu", cross_entropy(), augment={"shift": 1})
    files = Files(plain.data.x, thread_safe)
    data = Split(Stream(files, torch.arange(32)), plain.data.y)
    streamed = Trainer(copy.deepcopy(plain.model), cross_entropy(), data, plain.settings, seed=0)
    loaded = streamed.loaded(streamed.batches(), 5)
    next(loaded)
    assert all(files.reads.acquire(timeout=10) for _ in range(3 if thread_safe else 1))
    assert len(list(loaded)) == 4
    expected, found = (trainer.run(50, accuracy=lambda _: 0.0).last for trainer in (plain, streamed))
    assert all(found[name].equal(weight) for name, weight in expected.items())
    assert (threading.current_thread() in files.readers) != thread_safe


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_the_head_can_be_kept_from_weight_decay(optimizer):
    def no_gradient(model, x, y, *, progress):
        return 0 * model(x).sum(1)

    trainer = trainer_on("cpu", no_gradient, optimizer=optimizer, weight_decay=0.5, decay_head=False)
    head, first = head_of(trainer.model).weight, next(trainer.model.parameters())
    before = head.clone(), first.norm()
    with trainer.training_mode():
        trainer.step(next(iter(trainer.staged(trainer.batches(), 1))), 0.3)
    assert head.equal(before[0]) and first.norm() < before[1]
