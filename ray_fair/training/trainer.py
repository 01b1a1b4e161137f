"""The full-batch training loop for a batch of runs, with no host synchronization in an epoch."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.stages import Arrays, StageContext
from ray_fair.nn.module import BatchedModule
from ray_fair.training.capture import CapturedFunction, use_capture_stream
from ray_fair.training.checkpoints import Checkpointer
from ray_fair.training.memory import retain_freed_memory
from ray_fair.training.optimizer import BatchedAdam, OptimizerSettings
from ray_fair.training.selection import EarlyStopping, History, SelectionRule
from ray_fair.training.snapshots import EpochBuffer, RunEpoch, SnapshotArchive

TRAIN_LOSS = "train_loss"
_OUTPUTS, _STATE_PREFIX, _IS_FINITE = "outputs", "state/", "is_finite"
_MAX_POLL_INTERVAL = 32
_MAX_SNAPSHOT_BYTES_PER_RUN = 128 << 20


@dataclass(frozen=True)
class Validation:
    """The metrics and rules by which the outputs given to `Trainer.validate` select an epoch."""

    compute_metrics: Callable[[Tensor], Mapping[str, Tensor]]
    """Maps outputs of shape (epochs, runs, ...) to metrics of shape (epochs, runs)."""
    rules: Sequence[SelectionRule]
    """One selection rule per run."""
    early_stopping: Sequence[EarlyStopping] | None = None
    """One stopping criterion per run, or None to train for `max_epochs`."""


@dataclass(frozen=True)
class TrainingResult:
    """The result of `Trainer.fit` for one run."""

    epoch: int
    """The zero-based epoch that was selected, or at which the run diverged."""
    history: History
    has_diverged: bool = False
    notes: Mapping[str, str] = field(default_factory=dict)


class Trainer:
    """Trains `module`, whose parameters have one row per entry of `settings`.

    `fit` takes a function that runs one epoch. On CUDA that function is captured and replayed, so
    it must be static: after its first call it must not read a value to the host, change a shape, or
    depend on mutable Python state.

    Outputs and weights are buffered on the device. At each poll, the host computes the metrics of
    the buffered epochs in one pass. Early stopping and selection give the same result as if they
    had run after every epoch.

    Args:
        module: A result of `stack_modules`. With a single run, any module.
        settings: The learning rate and weight decay of each run.
        context: Stores the checkpoints.
        decayed: The parameters that weight decay applies to. By default, all.
        is_static: False if the epoch may not be static, or may use the global random generators.
            The epoch is then neither captured nor checkpointed.
        poll_interval: The maximum number of epochs between polls. Checkpoints are saved at polls.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Sequence[OptimizerSettings],
        context: StageContext | None = None,
        *,
        decayed: Collection[Tensor] | None = None,
        is_static: bool = True,
        poll_interval: int | None = None,
    ) -> None:
        self._module, self._run_count, self._is_static = module, len(settings), is_static
        self._context = context if context and is_static else StageContext()
        self._parameters = [tensor for tensor in module.parameters() if tensor.requires_grad]
        self._device = self._parameters[0].device
        self._optimizer = BatchedAdam(self._parameters, settings, decayed)
        layers = (layer for layer in module.modules() if isinstance(layer, BatchedModule))
        self._generators = list(dict.fromkeys(layer.generators for layer in layers))
        self._state = module.state_dict()
        run_bytes = sum(tensor.nbytes for tensor in self._state.values()) // self._run_count
        poll_interval = poll_interval or _MAX_POLL_INTERVAL
        capacity = min(poll_interval, max(1, _MAX_SNAPSHOT_BYTES_PER_RUN // run_bytes))
        self._buffer, self._archive = EpochBuffer(capacity, self._device), SnapshotArchive()
        self._history: dict[str, np.ndarray] = {}
        self._epoch_count = 0

    def minimize(self, loss: Tensor, *modules: nn.Module) -> None:
        """Take one Adam step on `loss`, of shape (runs,), for `modules` or else all parameters."""
        if modules:
            parameters = [
                parameter
                for module in modules
                for parameter in module.parameters()
                if parameter.requires_grad
            ]
            loss.sum().backward(inputs=parameters)
        else:
            parameters = self._parameters
            loss.sum().backward()
        self._optimizer.step(parameters)

    def validate(self, outputs: Tensor) -> None:
        """Record `outputs`, of shape (runs, ...), and the module's current state for this epoch."""
        self._buffer.write(_OUTPUTS, outputs)
        for name, tensor in self._get_module_state().items():
            self._buffer.write(_STATE_PREFIX + name, tensor.reshape(self._run_count, -1))

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """Disable dropout and gradients inside the `with` statement."""
        self._module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._module.train()

    def fit(
        self,
        run_epoch: Callable[[], Tensor | None],
        max_epochs: int,
        validation: Validation | None = None,
    ) -> list[TrainingResult]:
        """Train, and leave each run's selected weights in the module, in evaluation mode.

        A run that stops early or diverges stays in the batch until all runs have ended, and its
        later epochs are ignored.

        Args:
            run_epoch: A function that runs one epoch: calls `minimize` for each optimizer step and
                `validate` once, and may return each run's loss, with shape (runs,).
            max_epochs: The maximum number of epochs.
            validation: Selects each run's epoch. If None, the last weights are kept, and
                `run_epoch` need not call `validate`.

        Returns:
            One result per run.
        """

        def run_buffered_epoch() -> None:
            try:
                loss = run_epoch()
            except RuntimeError:
                # A failed capture leaves uninitialized gradients that an eager retry would add to.
                self._module.zero_grad()
                raise
            if loss is not None:
                self._buffer.write(TRAIN_LOSS, loss.reshape(self._run_count))
            self._buffer.index += 1

        run_step: Callable[[], None] = run_buffered_epoch
        if self._is_static and self._device.type == "cuda":
            run_step = CapturedFunction(run_buffered_epoch, self._generators)
        checkpointer = Checkpointer(self._context)
        if checkpoint := self._context.load_checkpoint():
            self._restore_checkpoint(checkpoint)
        self._module.train()
        with use_capture_stream(self._device), retain_freed_memory(), torch.enable_grad():
            epoch_limits = self._compute_epoch_limits(max_epochs, validation)
            while (remaining_count := max(epoch_limits) - self._epoch_count) > 0:
                buffered_count = min(remaining_count, self._buffer.capacity)
                self._buffer.index.zero_()
                for _ in range(buffered_count):
                    run_step()
                self._append_metrics(buffered_count, validation)
                epoch_limits = self._compute_epoch_limits(max_epochs, validation)
                if validation:
                    self._archive_candidates(buffered_count, epoch_limits, validation)
                has_ended = max(epoch_limits) <= self._epoch_count
                if checkpointer.is_due(is_phase_end=has_ended and not self._context.is_last):
                    checkpointer.save(self._create_checkpoint())
        self._module.eval()
        return self._collect_results(epoch_limits, validation)

    @torch.no_grad()
    def restore_epochs(self, keys: Sequence[RunEpoch]) -> None:
        """After `fit`, load the state of each (run, epoch) in `keys`.

        Only the selected epoch and those returned by the rule's `filter_candidates` are available.
        """
        self._archive.restore(keys, self._get_module_state(), self._run_count)

    def _get_module_state(self) -> Mapping[str, Tensor]:
        """Return the state, cached only if `is_static`, since other code may replace a buffer."""
        return self._state if self._is_static else self._module.state_dict()

    def _get_history(self, run: int, epoch_count: int) -> History:
        return {name: values[:epoch_count, run] for name, values in self._history.items()}

    @torch.no_grad()
    def _append_metrics(self, buffered_count: int, validation: Validation | None) -> None:
        buffered = {name: values[:buffered_count] for name, values in self._buffer.tensors.items()}
        metrics = dict(validation.compute_metrics(buffered[_OUTPUTS])) if validation else {}
        if TRAIN_LOSS in buffered:
            metrics[TRAIN_LOSS] = buffered[TRAIN_LOSS]
        # The sum of the outputs and the loss is finite only if all of them are.
        sums = torch.zeros(buffered_count, self._run_count, device=self._device)
        for name in buffered.keys() & {_OUTPUTS, TRAIN_LOSS}:
            sums = sums + buffered[name].reshape(*sums.shape, -1).sum(-1)
        metrics[_IS_FINITE] = sums.isfinite()
        table = torch.stack([values.double() for values in metrics.values()]).cpu().numpy()
        for name, values in zip(metrics, table, strict=True):
            self._history[name] = np.concatenate([self._history.get(name, values[:0]), values])
        self._epoch_count += buffered_count

    def _count_finite_epochs(self, run: int) -> int:
        is_finite = self._history[_IS_FINITE][:, run] if self._history else np.empty(0)
        return int(np.append(is_finite, 0).argmin())

    def _compute_epoch_limits(self, max_epochs: int, validation: Validation | None) -> list[int]:
        """Return each run's total epoch count, or a lower bound if the run has not ended."""
        epoch_limits = []
        for run in range(self._run_count):
            finite_count = self._count_finite_epochs(run)
            epoch_limit = finite_count + 1 if finite_count < self._epoch_count else max_epochs
            if validation and validation.early_stopping:
                history = self._get_history(run, finite_count) if finite_count else {}
                epoch_limit = min(epoch_limit, validation.early_stopping[run].count_epochs(history))
            epoch_limits.append(epoch_limit)
        return epoch_limits

    def _archive_candidates(
        self, buffered_count: int, epoch_limits: Sequence[int], validation: Validation
    ) -> None:
        """Archive the weights of the epochs that can still be selected, and free the others."""
        first_epoch, keys = self._epoch_count - buffered_count, set()
        archived_epochs: list[list[int]] = [[] for _ in epoch_limits]
        for run, epoch in sorted(self._archive.keys):
            archived_epochs[run].append(epoch)
        for run, (epoch_limit, rule) in enumerate(zip(epoch_limits, validation.rules, strict=True)):
            if epoch_count := min(epoch_limit, self._count_finite_epochs(run)):
                history = self._get_history(run, epoch_count)
                epochs = np.array([*archived_epochs[run], *range(first_epoch, epoch_count)])
                selected_epoch, _ = rule.select_epoch(history, epoch_count)
                candidates = rule.filter_candidates(history, epochs).tolist()
                keys |= {(run, epoch) for epoch in (selected_epoch, *candidates)}
        buffered = {name: self._buffer.tensors[_STATE_PREFIX + name] for name in self._state}
        self._archive.update(keys, buffered, first_epoch)

    @torch.no_grad()
    def _collect_results(
        self, epoch_limits: Sequence[int], validation: Validation | None
    ) -> list[TrainingResult]:
        results = []
        for run, epoch_limit in enumerate(epoch_limits):
            history = self._get_history(run, epoch_limit)
            if (finite_count := self._count_finite_epochs(run)) < epoch_limit:
                results.append(TrainingResult(finite_count, history, has_diverged=True))
            else:
                rule = validation.rules[run] if validation else SelectionRule()
                epoch, notes = rule.select_epoch(history, epoch_limit)
                results.append(TrainingResult(epoch, history, notes=notes))
        if validation:
            keys = [
                (run, result.epoch) for run, result in enumerate(results) if not result.has_diverged
            ]
            self.restore_epochs(keys)
        return results

    def _list_generators(self) -> list[torch.Generator]:
        return [
            generator
            for run_generators in self._generators
            for generator in run_generators.generators
        ]

    def _create_checkpoint(self) -> Arrays:
        groups: dict[str, Sequence[Tensor]] = {
            "tensor": [*self._state.values(), *self._optimizer.get_state()],
            "generator": [generator.get_state() for generator in self._list_generators()],
            "snapshot": list(self._archive.tensors.values()),
        }
        return {
            **{
                f"{group}/{index}": tensor.cpu().numpy()
                for group, tensors in groups.items()
                for index, tensor in enumerate(tensors)
            },
            **{f"history/{name}": values for name, values in self._history.items()},
            "snapshot_keys": np.array(self._archive.keys, np.int64).reshape(-1, 2),
        }

    def _restore_checkpoint(self, checkpoint: Arrays) -> None:
        for index, tensor in enumerate([*self._state.values(), *self._optimizer.get_state()]):
            tensor.copy_(torch.tensor(checkpoint[f"tensor/{index}"]))
        for index, generator in enumerate(self._list_generators()):
            generator.set_state(torch.tensor(checkpoint[f"generator/{index}"]))
        self._archive.keys = [(run, epoch) for run, epoch in checkpoint["snapshot_keys"].tolist()]
        self._archive.tensors = {
            name: torch.tensor(checkpoint[f"snapshot/{index}"], device=self._device)
            for index, name in enumerate(self._state)
            if f"snapshot/{index}" in checkpoint
        }
        self._history = {
            name.removeprefix("history/"): values
            for name, values in checkpoint.items()
            if name.startswith("history/")
        }
        self._epoch_count = len(self._history[_IS_FINITE])
