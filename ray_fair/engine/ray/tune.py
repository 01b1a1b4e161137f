"""Train packs of runs with Ray Tune: one pack per trial, or several in a very large sweep."""

import logging
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ray import tune
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.tune.experiment import Trial

from ray_fair.core.errors import RunError, StoreError
from ray_fair.core.stages import TrainingStage
from ray_fair.engine.ray.scheduler import RETRY_COUNT
from ray_fair.engine.ray.stage_runner import RETRY_COUNT_AFTER_SPLIT
from ray_fair.engine.worker import Worker, create_failed_result
from ray_fair.spaces.packs import estimate_device_memory, estimate_seconds, split_pack
from ray_fair.storage.locations import DISK_FULL_ERRNOS
from ray_fair.storage.store import Store

if TYPE_CHECKING:
    from ray_fair.engine.ray.allocation import Allocation

type RunPack = Sequence[TrainingStage]
type TrialPacks = Sequence[RunPack]
"""The packs that one trial trains in sequence."""

_MAX_TRIALS = 500
"""Tune keeps every trial in memory, and its event loop slows down with their number."""
_TRIALS_PER_SLOT = 32
"""Raises that limit on a large cluster, so that few slots are idle during the last trials."""
_STORE_RETRY_DELAY_SECONDS = 0.5
_STORE_ERROR_KEY = "store_error"


def train_packs(
    packs: Sequence[RunPack],
    worker: Worker,
    allocation: Allocation,
    on_start: Callable[[RunPack], None],
    on_end: Callable[[RunPack], None],
) -> None:
    """Train `packs`, and store a result or a failure for each of their runs.

    A trial that loses its worker on every attempt may be running out of memory, so it is split
    and resubmitted until each failing run is isolated.

    Args:
        packs: The runs to train.
        worker: Trains and stores them in Ray's worker processes.
        allocation: The resources of each trial.
        on_start: Called with a trial's runs when it starts.
        on_end: Called with runs once their results or failures are in the store.

    Raises:
        RunError: If the store or the disk of Ray's temporary files cannot be written.
    """
    max_trials = max(_MAX_TRIALS, _TRIALS_PER_SLOT * allocation.slot_count)
    trials: Sequence[TrialPacks] = sorted(
        batched(packs, math.ceil(len(packs) / max_trials), strict=False),
        # Longest first, which minimizes the idle time at the end.
        key=lambda trial_packs: -sum(map(estimate_seconds, trial_packs)),
    )
    retries = RETRY_COUNT
    while trials:
        split_trials: list[TrialPacks] = []
        for group_allocation, group in _group_by_gpu_share(trials, allocation):
            callback = _TrialCallback(group, worker.store, on_start, on_end, split_trials)
            _run_tuner(callback, worker, group_allocation, retries)
        trials, retries = split_trials, min(RETRY_COUNT, RETRY_COUNT_AFTER_SPLIT)


@contextmanager
def patch_out_of_memory_handling() -> Iterator[None]:
    """Make Tune retry a trial that Ray's memory monitor kills, for the duration of the block.

    Tune raises on an `OutOfMemoryError`, which aborts all other trials and does not identify the
    failed one. No option changes that, so this replaces a private method.
    """
    from ray.air.execution._internal.actor_manager import RayActorManager

    original = RayActorManager._actor_task_failed

    def handle_failure(self: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, OutOfMemoryError):
            exception = RayActorError(error_msg=str(exception))
        original(self, tracked_actor_task, exception)

    RayActorManager._actor_task_failed = handle_failure  # type: ignore[method-assign]
    try:
        yield
    finally:
        RayActorManager._actor_task_failed = original  # type: ignore[method-assign]


def _group_by_gpu_share(
    trials: Sequence[TrialPacks], allocation: Allocation
) -> list[tuple[Allocation, list[TrialPacks]]]:
    """Group `trials` by GPU fraction: a Tuner reuses actors, so its trials have equal resources."""
    groups: dict[float, tuple[Allocation, list[TrialPacks]]] = {}
    for packs in trials:
        fitted = allocation.fit_gpu_share(len(trials), max(map(estimate_device_memory, packs)))
        groups.setdefault(fitted.gpus, (fitted, []))[1].append(packs)
    return list(groups.values())


def _run_tuner(
    callback: _TrialCallback, worker: Worker, allocation: Allocation, retries: int
) -> None:
    # Failures are reported with their runs. Tune would also log a long traceback for each.
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    trainable = tune.with_parameters(_PackTrainable, trials=callback.trial_packs, worker=worker)
    label_selector = dict(allocation.label_selector)
    resources = tune.PlacementGroupFactory(
        [{"CPU": allocation.cpu_count, "GPU": allocation.gpus}],
        bundle_label_selector=[label_selector] if label_selector else None,
    )
    with (
        _unwrap_storage_errors(),
        patch_out_of_memory_handling(),
        # Results go to the store, so Tune's own files need no shared storage.
        TemporaryDirectory(prefix="ray_fair-", ignore_cleanup_errors=True) as storage_path,
    ):
        tune.Tuner(
            tune.with_resources(trainable, resources),
            param_space={"trial_index": tune.grid_search(list(range(len(callback.trial_packs))))},
            tune_config=tune.TuneConfig(
                reuse_actors=True, max_concurrent_trials=allocation.slot_count
            ),
            run_config=tune.RunConfig(
                name=f"packs-{uuid.uuid4().hex[:8]}",
                storage_path=storage_path,
                verbose=0,
                callbacks=[callback],
                failure_config=tune.FailureConfig(max_failures=retries),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


@contextmanager
def _unwrap_storage_errors() -> Iterator[None]:
    """Re-raise a store failure or a full disk without the exceptions that Tune wraps it in."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, StoreError):
                raise type(cause)(str(cause)) from None
            if isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS:
                raise RunError(
                    f"The disk of Ray's temporary files is full: {cause}. "
                    "Free some space and run the command again."
                ) from None
            cause = cause.__cause__ or cause.__context__
        raise


@dataclass(eq=False, repr=False)
class _TrialCallback(tune.Callback):
    """Forwards trial events on the driver, and appends the trials to resubmit to `split_trials`."""

    trial_packs: Sequence[TrialPacks]
    store: Store
    on_start: Callable[[RunPack], None]
    on_end: Callable[[RunPack], None]
    split_trials: list[TrialPacks]

    def __getstate__(self) -> dict[str, Any]:
        """Return no state. Tune pickles its callbacks for `Tuner.restore`, which is not used."""
        return {}

    def on_trial_start(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        self.on_start(self._get_runs(trial))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        if message := result.get(_STORE_ERROR_KEY):
            self._save_failures(trial, message)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        self.on_end(self._get_runs(trial))

    def on_trial_error(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        packs, runs = self._get_packs(trial), self._get_runs(trial)
        if len(runs) > 1:
            parts = packs if len(packs) > 1 else split_pack(runs)
            self.split_trials += [[pack] for pack in parts]
            return
        details = Path(trial.error_file).read_text() if trial.error_file else ""
        self._save_failures(
            trial,
            f"Its worker was lost {RETRY_COUNT + 1} times or more, possibly because it ran out of "
            f"memory.\n{details}",
        )
        self.on_end(runs)

    def _save_failures(self, trial: Trial, message: str) -> None:
        for training in self._get_runs(trial):
            self.store.save_failure(training.key, create_failed_result(training, message))

    def _get_packs(self, trial: Trial) -> TrialPacks:
        return self.trial_packs[trial.config["trial_index"]]

    def _get_runs(self, trial: Trial) -> RunPack:
        return list(chain.from_iterable(self._get_packs(trial)))


class _PackTrainable(tune.Trainable):
    """A class and not a function, so that a reused actor deserializes `trials` only once."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], trials: Sequence[TrialPacks], worker: Worker
    ) -> None:
        self._trials, self._worker = trials, worker

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        """Train this trial's packs. A store failure is returned, since splitting cannot fix it."""
        for attempt in range(RETRY_COUNT + 1):
            time.sleep(attempt * _STORE_RETRY_DELAY_SECONDS)
            try:
                self._train_unfinished_packs()
                return {"done": True}
            except StoreError as error:
                message = str(error)
        return {"done": True, _STORE_ERROR_KEY: message}

    def _train_unfinished_packs(self) -> None:
        for pack in self._trials[self.config["trial_index"]]:
            # An earlier attempt or another sweep may have stored it.
            if not all(map(self._worker.store.read_reusable_result, pack)):
                self._worker.train_with_bisection(pack)
