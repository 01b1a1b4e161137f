"""Detection of GPUs that torch cannot use, with simulated hardware."""

import warnings

import pytest
import torch

import ray_fair
from ray_fair.engine.cuda import find_cuda_problem
from tests.harness import needs_cuda


@pytest.fixture
def unsupported_gpu(monkeypatch):
    create_ones = torch.ones

    def create_ones_without_cuda(*arguments, **options):
        if options.get("device") == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nSecond line.")
        return create_ones(*arguments, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", create_ones_without_cuda)


def test_reports_cpu_only_build(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert find_cuda_problem().endswith("was built without CUDA")


def test_reports_outdated_driver(monkeypatch):
    def warn_about_driver():
        warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", warn_about_driver)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert "driver on your system is too old" in find_cuda_problem()


def test_reports_unsupported_architecture(unsupported_gpu):
    assert find_cuda_problem().endswith("(CUDA error: no kernel image is available)")


def test_single_run_uses_cpu_only_with_auto_device(unsupported_gpu, paths, monkeypatch):
    # Saving and restoring the random state must not initialize the simulated GPU.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    settings = {"dataset": "synthetic_social", "model": "mlp", "model.epochs": 2}
    with pytest.raises(ray_fair.InputError, match=r"device=cuda .* no kernel image"):
        ray_fair.run(settings | {"device": "cuda"})
    ray_fair.run(settings)
    assert ray_fair.load_results("single_runs")["device"].tolist() == ["cpu"]


@needs_cuda
def test_accepts_working_gpu():
    assert find_cuda_problem() is None
