"""Run one pack of stages on Ray, with retries for lost workers."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError, RayTaskError

from ray_fair.core.errors import StoreError
from ray_fair.core.stages import Stage
from ray_fair.engine.worker import Worker, format_error
from ray_fair.spaces.packs import split_pack

if TYPE_CHECKING:
    # Workers import this module, and do not need the method catalogs that `allocation` imports.
    from ray_fair.engine.ray.allocation import Allocation

RETRY_COUNT_AFTER_SPLIT = 1
"""Bounds the total number of attempts for a pack whose every member kills its worker."""
_CANCEL_POLL_INTERVAL_SECONDS = 0.2

type StageFailures = dict[str, str]
"""The error message of each failed stage, by stage key."""


class StageRunner:
    """Submits packs of stages from several driver threads, until `cancel` is called.

    Args:
        worker: Computes and stores the stages in Ray's worker processes.
        retry_count: The number of times that a pack is resubmitted after its worker is lost.
    """

    def __init__(self, worker: Worker, retry_count: int) -> None:
        self._worker, self._retry_count = worker, retry_count
        self._cancel_event = threading.Event()
        self._launcher_lock = threading.Lock()
        self._launcher: Any = None

    def run_pack(self, pack: Sequence[Stage], allocation: Allocation) -> StageFailures:
        """Compute the stages of `pack` that are not in the store, and block until they end."""
        try:
            if pack and pack[0].fine_tunes:
                failures = self._fine_tune_stage(pack[0], allocation)
            else:
                failures = self._run_task(pack, allocation, self._retry_count)
        except Exception as error:
            failures = {stage.key: format_error(error) for stage in pack}
        return {
            stage.key: f"The {stage.name} stage failed: {failures[stage.key]}"
            for stage in pack
            if stage.key in failures
        }

    def cancel(self) -> None:
        """Stop all remote work, so that every `run_pack` call returns."""
        with self._launcher_lock:
            self._cancel_event.set()
            if self._launcher is not None:
                ray.kill(self._launcher)

    def _fine_tune_stage(self, stage: Stage, allocation: Allocation) -> StageFailures:
        from ray_fair.engine.ray.train import WorkerLostError

        # Another sweep may have stored `stage` since this sweep was planned.
        if self._worker.store.has_stage(stage):
            return {}
        for _ in range(self._retry_count + 1):
            with TemporaryDirectory(prefix="ray_fair-", ignore_cleanup_errors=True) as directory:
                launcher = self._get_launcher(allocation)
                job = launcher.fine_tune.remote(stage, self._worker, allocation, Path(directory))
                try:
                    message = ray.get(job)
                except RayError as error:
                    # Any error that no task raised means that the launcher itself died.
                    is_task_error = isinstance(error, RayTaskError)
                    if is_task_error and not isinstance(error, WorkerLostError):
                        raise
                else:
                    return {stage.key: message} if message else {}
        return {
            stage.key: f"its workers were lost {self._retry_count + 1} times, possibly because "
            "they ran out of memory."
        }

    def _get_launcher(self, allocation: Allocation) -> Any:
        from ray_fair.engine.ray.train import start_train_launcher

        with self._launcher_lock:
            self._raise_if_cancelled()
            if self._launcher is None:
                max_job_count = min(allocation.max_fine_tuning_count, allocation.slot_count)
                self._launcher = start_train_launcher(max_job_count)
            return self._launcher

    def _run_task(
        self, pack: Sequence[Stage], allocation: Allocation, retry_count: int
    ) -> StageFailures:
        """Run `pack` as a Ray task, and bisect it if every attempt loses its worker.

        Ray's own retries are disabled, since they are unlimited for a task that runs out of memory.
        """
        task = (_compute_on_gpu if allocation.gpus else _compute_on_cpu).options(
            num_cpus=allocation.cpu_count,
            num_gpus=allocation.gpus,
            label_selector=allocation.label_selector,
        )
        for _ in range(retry_count + 1):
            # An earlier attempt or another sweep may have stored some of the stages.
            pack = [stage for stage in pack if not self._worker.store.has_stage(stage)]
            self._raise_if_cancelled()
            try:
                return self._wait_for_task(task.remote(self._worker, pack)) if pack else {}
            except RayError as error:
                message = format_error(error)
        if len(pack) == 1:
            return {pack[0].key: message}
        retry_count = min(retry_count, RETRY_COUNT_AFTER_SPLIT)
        first_failures, second_failures = (
            self._run_task(half, allocation, retry_count) for half in split_pack(pack)
        )
        return first_failures | second_failures

    def _wait_for_task(self, reference: ray.ObjectRef) -> StageFailures:
        while not ray.wait([reference], timeout=_CANCEL_POLL_INTERVAL_SECONDS)[0]:
            if self._cancel_event.is_set():
                ray.cancel(reference, force=True)
                raise CancelledError
        return ray.get(reference)

    def _raise_if_cancelled(self) -> None:
        if self._cancel_event.is_set():
            raise CancelledError


def _compute_pack(worker: Worker, pack: Sequence[Stage]) -> StageFailures:
    try:
        return worker.compute_with_bisection(pack)
    except StoreError as error:
        return {stage.key: format_error(error) for stage in pack}


@ray.remote(max_retries=0)
def _compute_on_cpu(worker: Worker, pack: Sequence[Stage]) -> StageFailures:
    return _compute_pack(worker, pack)


# A process that has initialized CUDA ignores the CUDA_VISIBLE_DEVICES of its later tasks, so each
# GPU task needs a new process. Ray accepts `max_calls` only in the decorator.
@ray.remote(max_retries=0, max_calls=1)
def _compute_on_gpu(worker: Worker, pack: Sequence[Stage]) -> StageFailures:
    return _compute_pack(worker, pack)
