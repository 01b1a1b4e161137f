"""Execute one run in this process, without Ray."""

import logging
from collections.abc import Sequence

import psutil

from ray_fair.core.errors import InputError, RunError
from ray_fair.core.paths import Paths
from ray_fair.core.results import Result
from ray_fair.core.stages import Stage, list_ancestors
from ray_fair.engine.cuda import find_cuda_problem
from ray_fair.engine.preflight import find_memory_shortage, run_preflight_checks
from ray_fair.engine.worker import Worker, create_failed_result, format_error, summarize_error
from ray_fair.spaces.keys import Resources
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import Space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from ray_fair.tracking.recorder import Recorder

log = logging.getLogger("ray_fair")


def run_locally(paths: Paths, space: Space, *, retrain: bool = False) -> Result:
    """Train the only run of `space`, or reuse its stored result, and record it in MLflow.

    Raises:
        InputError: If this machine lacks the memory or the device that the run requires.
        RunError: If the run fails. The failure is recorded too.
    """
    store = Store(paths.store, paths.home)
    (run,) = plan_grid(space, DatasetCache(paths, store).prepare_dataset)
    training = run.training
    result = None if retrain else store.read_reusable_result(training)
    stages = [] if result else store.find_missing_stages([training])
    if not result and (
        reason := find_memory_shortage([*stages, training], psutil.virtual_memory().total)
    ):
        raise InputError(reason)
    worker = create_local_worker(store, space.resources, stages)
    recorder = Recorder(paths, space, DatasetCache(paths, store, download=False).prepare_dataset)

    def record_result(result: Result) -> None:
        for stage in list_ancestors([training]):
            if stage.fine_tunes and (stage_result := store.read_stage_result(stage.key)):
                recorder.record_stage(stage, stage_result)
        recorder.record_runs([(run, result)])
        recorder.update_configurations()

    if result is None:
        try:
            compute_stages_locally(worker, stages)
            (result,) = worker.train_pack([training])
        except Exception as error:
            try:
                record_result(create_failed_result(training, format_error(error)))
            except RunError as recording_error:
                log.warning(f"The failure was not recorded: {recording_error}")
            message = summarize_error(error)
            if isinstance(error, InputError | RunError) and message == str(error):
                raise
            raise RunError(message) from error
    record_result(result)
    if result.error:
        raise RunError(result.error)
    return result


def create_local_worker(store: Store, resources: Resources, stages: Sequence[Stage]) -> Worker:
    """Run the preflight checks for `stages`, and return a worker for this process.

    Raises:
        InputError: If `resources` requires a GPU that torch cannot use.
    """
    allows_gpu = resources.device != "cpu" and resources.gpus != 0
    problem = find_cuda_problem() if allows_gpu else None
    if problem and (resources.device == "cuda" or resources.gpus):
        setting = f"resources.gpus={resources.gpus:g}" if resources.gpus else "device=cuda"
        raise InputError(f"{setting} asks for a GPU, but {problem}.")
    device = "cuda" if allows_gpu and not problem else "cpu"
    run_preflight_checks(stages, resources, device, resources.cpus)
    return Worker(store, device, resources.cpus, timeout_seconds=resources.timeout)


def compute_stages_locally(worker: Worker, stages: Sequence[Stage]) -> None:
    """Compute and store `stages` in the given order."""
    for stage in stages:
        log.info(f"Computing the {stage.name} stage.")
        worker.compute_stage(stage)
