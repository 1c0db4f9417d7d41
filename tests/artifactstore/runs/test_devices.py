"""Each evaluator gets its own devices. A script stands in for nvidia-smi, so no GPU is needed."""

import os

import pytest

from artifactstore.runs import devices
from manifests.errors import ArtstoreError, BadInputError


@pytest.fixture
def four_gpus(lab, monkeypatch):
    script = lab.folder / "bin" / "nvidia-smi"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\nfor n in 0 1 2 3; do echo "$n, GPU-$n$n$n, NVIDIA H100 80GB HBM3, 81000"; done\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_torch_has_cuda", lambda: True)


def seen_by_evaluators(lab, limits=None, **options):
    sealed = lab.store.eval(lab.approved(rows=12, params={"seconds": 0.4}, limits=limits or {}), **options)
    return {each.gpus for each in lab.traced()}, sealed.result.environment.device


def test_every_visible_gpu_gets_an_evaluator_that_sees_it_alone(lab, four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-11")

    assert seen_by_evaluators(lab) == ({"GPU-333", "GPU-111"}, "NVIDIA H100 80GB HBM3")


def test_devices_count_within_what_was_already_allowed(lab, four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")

    with pytest.raises(BadInputError, match="no GPU 2"):
        seen_by_evaluators(lab, devices=[2])
    assert seen_by_evaluators(lab, devices=[0])[0] == {"GPU-222"}


def test_a_large_model_gets_several_gpus(lab, four_gpus):
    assert seen_by_evaluators(lab, {"gpus": 2})[0] == {"GPU-000,GPU-111", "GPU-222,GPU-333"}


def test_jobs_run_side_by_side_on_the_cpu_and_see_no_gpu(lab, four_gpus):
    gpus, kind = seen_by_evaluators(lab, jobs=2)

    assert gpus == {"-"}
    assert kind.startswith("cpu")
    assert len({each.pid for each in lab.traced()}) == 2


def test_a_spec_for_cuda_never_falls_back_to_the_cpu(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    with pytest.raises(ArtstoreError, match="needs 1 GPU"):
        seen_by_evaluators(lab, {"device": "cuda"})
