"""Choosing devices and workers, with GPUs that are only pretended."""

import os

import pytest
import torch
from torch import nn

from robustbench_lm import InputError
from robustbench_lm.engines import LocalEngine, Setup, default_workers, find_devices, process
from robustbench_lm.engines.placement import Placement
from robustbench_lm.store import Store


def test_a_run_says_when_memory_changed_its_batch(study, monkeypatch):
    linear = nn.Linear.forward

    def scarce(self, x):
        if len(x) > 10 and not self.weight.requires_grad:
            raise torch.OutOfMemoryError
        return linear(self, x)

    one = ["methods=[cross-entropy]", "seeds=0", "evaluate.transfer=false"]
    study.run(workers=1, overrides=one)
    monkeypatch.setattr(nn.Linear, "forward", scarce)
    manifest = study.run(workers=1, overrides=[*one, "evaluate.examples=30"]).manifest
    assert not manifest.failures
    assert any("evaluate.batch_size: 8" in note for note in manifest.notes)


def pretend(monkeypatch, gpus, cores=16):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)


def test_cuda_without_a_gpu_is_an_error(monkeypatch):
    pretend(monkeypatch, gpus=0)
    assert find_devices("auto") == [torch.device("cpu")]
    with pytest.raises(InputError, match=r"no CUDA device.*Use --device cpu"):
        find_devices("cuda")
    assert Placement("cuda", None, "tcp://127.0.0.1:1").device == "cuda"  # the cluster may have some


@pytest.mark.parametrize(
    ("cores", "small", "expected"), [(16, True, 8), (16, False, 2), (4, True, 4), (1, True, 2)]
)
def test_small_models_share_a_gpu(monkeypatch, cores, small, expected):
    pretend(monkeypatch, gpus=2, cores=cores)
    assert default_workers(find_devices("auto"), small_models=small) == expected


def test_each_worker_sees_only_its_own_gpu(monkeypatch, tmp_path):
    pretend(monkeypatch, gpus=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-5e1f")
    seen = []
    monkeypatch.setattr(
        process.subprocess, "Popen", lambda *_, env, **__: seen.append(env["CUDA_VISIBLE_DEVICES"])
    )
    monkeypatch.setattr(process, "_send", lambda *_: None)
    LocalEngine(Store(tmp_path), Setup.capture((), set()), find_devices("cuda"), workers=6).prepare(jobs=5)
    assert seen == ["3", "GPU-5e1f", "3", "GPU-5e1f", "3"]
