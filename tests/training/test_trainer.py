"""Tests of the trainer and its optimizer that use no built-in model."""

import numpy as np
import pytest
import torch
from torch import nn

from ray_fair.training.optimizer import BatchedAdam, OptimizerSettings
from ray_fair.training.selection import BestMetric
from ray_fair.training.trainer import Trainer, Validation
from tests.training.regression import train_regression
from tests.training_checks import (
    CheckpointingContext,
    SimulatedCrash,
    assert_capturable,
    intercept_operators,
    set_checkpoint_interval,
)


@pytest.fixture(scope="module")
def default_result():
    return train_regression("cpu")


@pytest.mark.parametrize("seed", range(5))
def test_batched_adam_equals_one_torch_adam_per_run(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    settings = [OptimizerSettings(rng.choice([0.1, 0.01]), rng.choice([0, 0.3])) for _ in range(6)]
    stacked = [nn.Parameter(torch.randn(6, *shape).double()) for shape in [(3, 2), (1,), ()]]
    run_parameters = [
        [nn.Parameter(tensor[run].detach().clone()) for tensor in stacked] for run in range(6)
    ]
    optimizer = BatchedAdam(stacked, settings, decayed=stacked[:2])
    references = [
        torch.optim.Adam([{"params": run[:2], "weight_decay": decay}, {"params": run[2:]}], lr)
        for run, (lr, decay) in zip(run_parameters, settings, strict=True)
    ]
    for _ in range(8):
        for index in np.flatnonzero(rng.random(3) < 0.7):
            stacked[index].grad = torch.randn_like(stacked[index])
            for run, gradient in zip(run_parameters, stacked[index].grad, strict=True):
                run[index].grad = gradient.clone()
        optimizer.step(stacked)
        for reference in references:
            reference.step()
            reference.zero_grad()
    assert all(tensor.grad is None for tensor in stacked)
    expected = [torch.stack(tensors) for tensors in zip(*run_parameters, strict=True)]
    torch.testing.assert_close(stacked, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("poll_interval", [1, 3, 40])
def test_results_do_not_depend_on_poll_interval(poll_interval, default_result):
    actual = train_regression("cpu", poll_interval=poll_interval)
    torch.testing.assert_close(actual, default_result, rtol=0, atol=0)


@pytest.mark.parametrize("save_count", [1, 5, 6])
def test_resumed_fit_runs_only_the_remaining_epochs(save_count, default_result):
    context, phases = CheckpointingContext(crash_at_save=save_count), []
    with set_checkpoint_interval(7):
        with pytest.raises(SimulatedCrash):
            train_regression("cpu", context=context)
        actual = train_regression("cpu", lambda phase, _: phases.append(phase), context=context)
    assert phases.count("start") == max(0, 40 - 7 * save_count)
    torch.testing.assert_close(actual, default_result, rtol=0, atol=0)


@pytest.mark.parametrize(
    "access_host",
    [
        lambda weight: weight.sum().item(),
        lambda weight: weight.numpy(),
        lambda weight: weight[weight > 0],
        lambda weight: torch.tensor([1.0]),
    ],
    ids=["item", "numpy", "mask", "tensor"],
)
def test_assert_capturable_rejects_host_access(access_host):
    def access_host_at_start(phase, module):
        if phase == "start":
            access_host(module.linear.weight.detach())

    with pytest.raises(AssertionError, match=r"host|synchronizes"):
        assert_capturable(lambda: train_regression("cpu", access_host_at_start, epoch_count=3))


def test_intercept_operators_reports_forward_and_backward_operators():
    """Detects changes to the private torch API that `intercept_operators` uses."""
    x, calls = torch.ones(2, requires_grad=True), {}

    def record_call(name, arguments, output):
        calls[name] = arguments, output

    with intercept_operators(record_call):
        concatenated = torch.cat([x, x])
        concatenated.sin().sum().backward()
    arguments, output = calls["cat"]
    assert [value is x for value in arguments] == [True, True]
    assert torch.equal(output, concatenated)
    assert "cos" in calls


def test_unbatched_module_is_restored_to_selected_weights_and_buffers():
    torch.manual_seed(0)
    module, x, states = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(9, 3), []
    trainer = Trainer(module, [OptimizerSettings(0.1)], is_static=False)

    def run_epoch():
        trainer.minimize(module(x).abs().mean())
        states.append({name: tensor.clone() for name, tensor in module.state_dict().items()})
        trainer.validate(torch.tensor([float(len(states) == 4)]))

    validation = Validation(lambda scores: {"score": scores}, [BestMetric("score")])
    (result,) = trainer.fit(run_epoch, 40, validation)
    assert (result.epoch, module.training) == (3, False)
    torch.testing.assert_close(module.state_dict(), states[3], rtol=0, atol=0)


def test_divergence_reports_its_first_epoch_and_ends_the_fit():
    module, losses = nn.Linear(1, 1), iter([1.0, 2.0, torch.inf, 3.0, 4.0])
    trainer = Trainer(module, [OptimizerSettings(0.1)], poll_interval=5)
    (result,) = trainer.fit(lambda: torch.tensor([next(losses)]), 1000)
    assert (result.has_diverged, result.epoch) == (True, 2)
