"""CUDA graph capture, and the eager fallback after a capture that fails."""

from unittest import mock

import pytest
import torch

from tests.harness import needs_cuda
from tests.training.regression import train_regression
from tests.training_checks import assert_captured, disable_capture

each_failing_phase = pytest.mark.parametrize("failing_phase", ["start", "validation", "backward"])


@each_failing_phase
def test_failed_epoch_restores_training_mode_and_clears_gradients(failing_phase):
    """After a capture that fails, the same epoch runs again eagerly."""
    modules = []

    def raise_error_in_phase(phase, module):
        if phase == failing_phase:
            modules.append(module)
            raise RuntimeError("aborted")

    with pytest.raises(RuntimeError, match="aborted"):
        train_regression("cpu", raise_error_in_phase)
    assert modules[0].training
    assert all(parameter.grad is None for parameter in modules[0].parameters())


def train_regression_eagerly():
    with disable_capture():
        return train_regression("cuda")


@needs_cuda
def test_captured_training_equals_eager():
    with assert_captured():
        actual = train_regression("cuda")
    torch.testing.assert_close(actual, train_regression_eagerly())


@needs_cuda
@each_failing_phase
def test_failed_capture_falls_back_to_eager_and_leaves_cuda_usable(failing_phase):
    def copy_value_to_host(phase, module):
        if phase == failing_phase:
            module.linear.weight.detach().sum().item()

    expected = train_regression_eagerly()
    with mock.patch("ray_fair.training.capture.log") as log:
        torch.testing.assert_close(train_regression("cuda", copy_value_to_host), expected)
    log.warning.assert_called_once()

    assert not torch.equal(torch.rand(8, device="cuda"), torch.rand(8, device="cuda"))
    with assert_captured():
        torch.testing.assert_close(train_regression("cuda"), expected)

    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved_bytes - (1 << 28)
