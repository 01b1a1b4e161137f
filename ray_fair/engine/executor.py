"""Execute runs: reuse stored results, compute the missing ones, and record all in MLflow."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import batched, chain

from ray_fair.core.errors import InputError
from ray_fair.core.paths import Paths
from ray_fair.core.progress import track_progress
from ray_fair.core.results import Result
from ray_fair.core.stages import Stage, TrainingStage, list_ancestors
from ray_fair.engine.preflight import find_memory_shortage, run_preflight_checks
from ray_fair.engine.ray.allocation import Allocation, Allocations
from ray_fair.engine.ray.cluster import connect_to_cluster
from ray_fair.engine.worker import Worker, create_failed_result, get_parent_failure
from ray_fair.plugins.dependencies import find_changed_input, is_current
from ray_fair.spaces.packs import filter_packs, form_packs
from ray_fair.spaces.plan import Run
from ray_fair.spaces.space import Space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.heartbeat import start_heartbeat
from ray_fair.storage.model_cache import publish_models
from ray_fair.storage.store import Store
from ray_fair.tracking.async_writer import AsyncWriter
from ray_fair.tracking.recorder import Recorder
from ray_fair.tracking.records import MlflowRecord

log = logging.getLogger("ray_fair")
_SUMMARY_INTERVAL_SECONDS = 120
_RECORD_BATCH_SIZE = 200


class _StoredResults(Mapping[str, Result]):
    """Reads results on access, so that queued MLflow writes keep no curves in memory.

    A result with other inputs than this process sees is replaced by a failure, which is added to
    `rejections`. The store is not changed, since the result may be valid for another project.
    """

    def __init__(self, store: Store, runs: Iterable[Run], rejections: dict[str, Result]) -> None:
        self._rejections = rejections
        self._store, self._trainings = store, {run.training.key: run.training for run in runs}

    def __getitem__(self, key: str) -> Result:
        return self.read_many([key])[0]

    def read_many(self, keys: Sequence[str]) -> list[Result]:
        stored = zip(keys, self._store.read_run_results(keys), strict=True)
        return [
            self._verify_inputs(key, result) if result else self._create_missing_result(key)
            for key, result in stored
        ]

    def _verify_inputs(self, key: str, result: Result) -> Result:
        training = self._trainings[key]
        has_inputs = result.inputs is not None or not result.error
        if has_inputs and (name := find_changed_input(training, result)):
            reason = (
                f"{name} differs between the stored result and this command. It changed during the "
                "sweep, differs on a worker's node, or belongs to a concurrent sweep on the same "
                "store. Make it equal on all nodes and sweep again."
            )
            self._rejections.setdefault(key, create_failed_result(training, reason))
        return self._rejections.get(key, result)

    def _create_missing_result(self, key: str) -> Result:
        reason = (
            f"runs/{key}.json was not found in the store. Set --store to a location that all nodes "
            "share."
        )
        return create_failed_result(self._trainings[key], reason)

    def __iter__(self) -> Iterator[str]:
        return iter(self._trainings)

    def __len__(self) -> int:
        return len(self._trainings)


class Executor(ExitStack):
    """A context manager that executes runs. It starts Ray only if there is work to compute.

    Attributes:
        attempted_keys: The keys of the runs that workers have trained, successfully or not.
        rejections: The failure of each run whose stored result has other inputs, by training key.
    """

    def __init__(self, paths: Paths, space: Space, store: Store) -> None:
        super().__init__()
        self._paths, self._space, self._store = paths, space, store
        self._writer = AsyncWriter(lambda: self._recorder.is_server_available())
        self.callback(self._writer.stop_thread)
        self.push(self._close_records)
        self._running_keys = self.enter_context(start_heartbeat(store.files))
        self._last_summary_time = time.monotonic()
        self._running_fine_tunings: dict[str, Stage] = {}
        self._is_flushed = False
        self.attempted_keys: set[str] = set()
        self.rejections: dict[str, Result] = {}

    @cached_property
    def _recorder(self) -> Recorder:
        datasets = DatasetCache(self._paths, self._store, download=False)
        return Recorder(self._paths, self._space, datasets.prepare_dataset)

    @cached_property
    def _allocations(self) -> Allocations:
        allocations = self.enter_context(
            connect_to_cluster(self._space.resources, self._create_worker)
        )
        allocation = allocations.default
        log.info(f"Ray provides {allocation.slot_count} concurrent workers on {allocation.device}.")
        return allocations

    def execute(self, runs: Sequence[Run]) -> Mapping[str, Result]:
        """Compute and record `runs`, and return their results by training key.

        Raises:
            InputError: If the cluster cannot provide the resources that a run requires.
            StoreError: If the store cannot be read or written.
        """
        results = _StoredResults(self._store, runs, self.rejections)
        trainings = {run.training.key: run.training for run in runs}
        ended = self._invalidate_outdated_runs(trainings)
        ended |= self._fail_oversized([t for key, t in trainings.items() if key not in ended])
        pending = [training for key, training in trainings.items() if key not in ended]
        stages = self._store.find_missing_stages(pending)
        if pending:
            allocation = self._allocations.language_model
            cpu_count = allocation.slot_count * allocation.cpu_count
            run_preflight_checks(stages, self._space.resources, allocation.device, cpu_count)
            if allocation.is_distributed:
                publish_models(self._store.files, stages)

        planned_stages = list_ancestors(trainings.values())
        for stage in planned_stages:
            if stage.fine_tunes and (result := self._store.read_stage_result(stage.key)):
                self._writer.submit_write(self._recorder.record_stage, stage, result)
        self._record_runs([run for run in runs if run.training.key in ended], results)
        if pending:
            failed_stages = self._compute_stages(self._form_packs(planned_stages, stages))
            self._train_runs(
                runs, self._form_packs(trainings.values(), pending), failed_stages, results
            )
        self._writer.submit_write(self._recorder.update_configurations)
        return results

    def collect_records(self, runs: Sequence[Run]) -> list[MlflowRecord]:
        """Wait for all MLflow writes, and return the records of `runs`. Call this last."""
        self._is_flushed = True
        self._writer.flush_writes()
        return self._recorder.get_records(runs)

    def _create_worker(self, allocation: Allocation) -> Worker:
        timeout = self._space.resources.timeout
        return Worker(
            self._store, allocation.device, allocation.cpu_count, allocation.is_distributed, timeout
        )

    def _close_records(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After an exception or an interrupt, end the records that have the status RUNNING."""
        if error_type and "_recorder" in vars(self) and not self._is_flushed:
            for stage in self._running_fine_tunings.values():
                result = create_failed_result(stage, "The sweep was interrupted.")
                self._writer.submit_write(self._recorder.record_stage, stage, result)
            self._writer.submit_write(self._recorder.update_configurations)

    def _invalidate_outdated_runs(self, trainings: Mapping[str, TrainingStage]) -> set[str]:
        """Remove the results whose inputs changed, and return the keys of the reusable ones."""
        reusable_keys = set()
        for key, result in self._store.read_ended_runs(trainings):
            if not is_current(trainings[key], result):
                self._store.remove_run(key)
            elif not result.error:
                reusable_keys.add(key)
        return reusable_keys

    def _form_packs[S: Stage](self, planned: Iterable[S], pending: Iterable[S]) -> list[list[S]]:
        """Form packs before removing finished work, so that a resumed sweep has equal packs."""
        capacity = self._allocations.default.gpu_capacity
        packs = form_packs(planned, self._space.resources.pack, capacity)
        return filter_packs(packs, {stage.key for stage in pending})

    def _fail_oversized(self, trainings: Sequence[TrainingStage]) -> set[str]:
        """Fail the runs that exceed every node's memory. In a grid, raise `InputError` instead."""
        failed = set()
        for training in trainings:
            stages = [*list_ancestors([training]), training]
            if reason := find_memory_shortage(stages, self._allocations.default.memory):
                if self._space.options.search == "grid":
                    raise InputError(reason)
                self._store.save_failure(training.key, create_failed_result(training, reason))
                failed.add(training.key)
        return failed

    def _compute_stages(self, packs: Sequence[Sequence[Stage]]) -> dict[str, str]:
        """Compute `packs`, and return the error message of each failed stage, by key."""
        if not packs:
            return {}
        from ray_fair.engine.ray.scheduler import compute_stages

        def on_stage_running(stage: Stage) -> None:
            self._running_keys.add(stage.key)
            if stage.fine_tunes:
                self._running_fine_tunings[stage.key] = stage
            logs_curves = stage.fine_tunes and not self._writer.is_blocked
            if logs_curves and (curves := self._store.read_live_curves(stage.key)):
                self._writer.submit_write(self._recorder.log_stage_curves, stage, curves)

        failures, worker = {}, self._create_worker(self._allocations.default)
        with track_progress("stages", sum(map(len, packs))) as advance:
            for stage, reason in compute_stages(packs, worker, self._allocations, on_stage_running):
                self._running_keys.discard(stage.key)
                self._running_fine_tunings.pop(stage.key, None)
                if reason:
                    failures[stage.key] = reason
                if stage.fine_tunes:
                    result = (
                        create_failed_result(stage, reason)
                        if reason
                        else self._store.read_stage_result(stage.key)
                    )
                    self._writer.submit_write(self._recorder.record_stage, stage, result)
                advance(1)
        return failures

    def _train_runs(
        self,
        runs: Sequence[Run],
        packs: Sequence[Sequence[TrainingStage]],
        failed_stages: dict[str, str],
        results: _StoredResults,
    ) -> None:
        from ray_fair.engine.ray.tune import train_packs

        runs_by_key = defaultdict(list)
        for run in runs:
            runs_by_key[run.training.key].append(run)

        def fail_if_parent_failed(training: TrainingStage) -> bool:
            if reason := get_parent_failure(training, failed_stages):
                self._store.save_failure(training.key, create_failed_result(training, reason))
                self._record_runs(runs_by_key[training.key], results)
            return bool(reason)

        def on_pack_start(pack: Iterable[TrainingStage]) -> None:
            self._running_keys.update(training.key for training in pack)

        def on_pack_end(pack: Iterable[TrainingStage]) -> None:
            ended = []
            for training in pack:
                ended += runs_by_key[training.key]
                self._running_keys.discard(training.key)
            self._record_runs(ended, results)
            self.attempted_keys.update(run.key for run in ended)
            advance(len(ended))

        packs = filter_packs(packs, {t.key for t in chain(*packs) if not fail_if_parent_failed(t)})
        if packs:
            allocation = self._allocations.default
            total = sum(len(runs_by_key[training.key]) for pack in packs for training in pack)
            with track_progress("runs", total) as advance:
                train_packs(
                    packs, self._create_worker(allocation), allocation, on_pack_start, on_pack_end
                )

    def _record_runs(self, runs: Sequence[Run], results: _StoredResults) -> None:
        recorder = self._recorder

        def record_batch(batch: Sequence[Run]) -> None:
            stored = results.read_many([run.training.key for run in batch])
            recorder.record_runs(zip(batch, stored, strict=True))

        for batch in batched(runs, _RECORD_BATCH_SIZE, strict=False):
            self._writer.submit_write(record_batch, batch)
        if time.monotonic() - self._last_summary_time > _SUMMARY_INTERVAL_SECONDS:
            self._last_summary_time = time.monotonic()
            self._writer.submit_write(self._recorder.update_configurations)
