"""Checks that training code can be captured as a CUDA graph, is batched, and can be resumed."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

from ray_fair.core.stages import StageContext
from ray_fair.training.checkpoints import Checkpointer
from ray_fair.training.trainer import Trainer

# These read a value to the host, have an output shape that depends on values, or wrap host data.
HOST_OPERATORS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "is_nonzero",
    "lift_fresh",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
    "unique_dim",
}
MAX_BATCH_OPERATOR_RATIO = 1.5


def intercept_operators(callback):
    """Return a context manager that calls `callback(name, arguments, output)` for each ATen call.

    `arguments` has the positional and keyword values, with lists flattened. This is the only use
    of a private torch API: no public one reports the operators of a backward pass.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            keywords = keywords or {}
            output = operator(*arguments, **keywords)
            flattened = [
                item
                for value in (*arguments, *keywords.values())
                for item in (value if isinstance(value, list | tuple) else [value])
            ]
            callback(operator.overloadpacket.__name__, flattened, output)
            return output

    return Interceptor()


def record_operator(calls, name, arguments, output):
    """Append operator `name`, its shapes and scalars to `calls`, asserting no host access."""
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    assert name not in HOST_OPERATORS, f"{name} exchanges data with the host"
    assert not name.lstrip("_").startswith("linalg_") or "norm" in name, f"{name} synchronizes"
    if name.rstrip("_") in ("index", "index_put"):
        indices = tensors[1:] if name == "index" else tensors[1:-1]
        assert all(index.dtype != torch.bool for index in indices), "a mask index synchronizes"
    scalars = [value for value in arguments if isinstance(value, int | float)]
    calls.append((name, [tuple(tensor.shape) for tensor in tensors], repr(scalars)))


def fail_on_host_access(*arguments, **keywords):
    raise AssertionError("an epoch exchanged data with the host")


@contextmanager
def record_epochs():
    """Yield a list that receives, for each call of `Trainer.fit`, the operator calls of each epoch.

    The first epoch of a fit is excluded, because it runs eagerly and builds the constants. Any
    later epoch that exchanges data with the host raises `AssertionError`.
    """
    fits, original_fit = [], Trainer.fit

    def fit_and_record_epochs(trainer, run_epoch, *arguments, **keywords):
        epochs, is_first_epoch = [], True
        fits.append(epochs)

        def run_recorded_epoch():
            nonlocal is_first_epoch
            if is_first_epoch:
                is_first_epoch = False
                return run_epoch()
            calls = []
            with (
                mock.patch.multiple(
                    torch.Tensor, numpy=fail_on_host_access, tolist=fail_on_host_access
                ),
                mock.patch.multiple(
                    torch, from_numpy=fail_on_host_access, tensor=fail_on_host_access
                ),
                intercept_operators(partial(record_operator, calls)),
            ):
                loss = run_epoch()
            epochs.append(calls)
            return loss

        return original_fit(trainer, run_recorded_epoch, *arguments, **keywords)

    with mock.patch.object(Trainer, "fit", fit_and_record_epochs):
        yield fits


def assert_capturable(train):
    """Assert, without a GPU, that all epochs after the first dispatch identical operator calls.

    `train()` must run at least three epochs in each call of `Trainer.fit`.
    """
    with record_epochs() as fits:
        train()
    assert fits
    for first, second, *later in fits:
        assert first
        assert all(epoch == first for epoch in (second, *later))


def assert_batched(train_one_seed, train_ten_seeds):
    """Assert that ten seeds dispatch at most `MAX_BATCH_OPERATOR_RATIO` times one seed's calls."""
    operator_counts = []
    for train in (train_one_seed, train_ten_seeds):
        with record_epochs() as fits:
            train()
        operator_counts.append([len(epochs[0]) for epochs in fits])
    assert operator_counts[0]
    for single_count, batched_count in zip(*operator_counts, strict=True):
        assert batched_count <= MAX_BATCH_OPERATOR_RATIO * single_count


class SimulatedCrash(Exception):
    """Raised by `CheckpointingContext` to interrupt training."""


class CheckpointingContext(StageContext):
    """Stores checkpoints in memory. Save number `crash_at_save` raises `SimulatedCrash`."""

    def __init__(self, device="cpu", crash_at_save=None, shared_state=None, name=()):
        super().__init__(device)
        self.shared_state = shared_state or {
            "crash_at_save": crash_at_save,
            "save_count": 0,
            "load_count": 0,
            "checkpoints": {},
        }
        self.name = name

    def create_part_context(self, part_index, *, is_last):
        part_context = CheckpointingContext(
            self.device, shared_state=self.shared_state, name=(*self.name, part_index)
        )
        part_context.is_last = is_last
        return part_context

    def save_checkpoint(self, state):
        self.shared_state["checkpoints"][self.name] = {
            key: array.copy() for key, array in state.items()
        }
        self.shared_state["save_count"] += 1
        if self.shared_state["save_count"] == self.shared_state["crash_at_save"]:
            raise SimulatedCrash

    def load_checkpoint(self):
        self.shared_state["load_count"] += self.name in self.shared_state["checkpoints"]
        return self.shared_state["checkpoints"].get(self.name)


@contextmanager
def set_checkpoint_interval(epoch_count):
    """Make `Trainer.fit` save a checkpoint after every `epoch_count` epochs."""
    with (
        mock.patch("ray_fair.training.trainer._MAX_POLL_INTERVAL", epoch_count),
        mock.patch.object(Checkpointer, "is_due", return_value=True),
    ):
        yield


def disable_capture():
    """Return a context in which CUDA epochs run eagerly, so that Python hooks see all of them."""
    return mock.patch("ray_fair.training.trainer.CapturedFunction", lambda function, *_: function)


@contextmanager
def assert_captured():
    """Assert that the `with` body replays a CUDA graph and never falls back to eager execution."""
    replay = torch.cuda.CUDAGraph.replay
    with (
        mock.patch("ray_fair.training.capture.log") as log,
        mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
        ) as replay_mock,
    ):
        yield
    assert log.warning.call_args_list == []
    assert replay_mock.called
