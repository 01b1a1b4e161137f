"""Run a sweep, or estimate its remaining work."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ray_fair.core.paths import Paths
from ray_fair.core.results import Result
from ray_fair.core.stages import list_ancestors
from ray_fair.engine.estimates import ResourceEstimate, estimate_resources
from ray_fair.plugins.dependencies import is_current
from ray_fair.spaces.plan import Run, plan_grid
from ray_fair.spaces.space import Space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store

if TYPE_CHECKING:
    import pandas as pd

    from ray_fair.engine.search import ExecuteRuns

log = logging.getLogger("ray_fair")
_MAX_REPORTED_ERRORS = 5


def run_sweep(paths: Paths, space: Space) -> pd.DataFrame:
    """Execute the unfinished runs of `space`, and return a table with one row per run."""
    from ray_fair.engine.executor import Executor
    from ray_fair.tracking.dataframes import build_results_frame

    store = Store(paths.store, paths.home)
    with Executor(paths, space, store) as executor:
        runs = explore_space(space, DatasetCache(paths, store), executor.execute)
        frame = build_results_frame(executor.collect_records(runs))
    attempted_keys = executor.attempted_keys
    if not (frame["status"] == "finished").all():
        finished = store.read_finished_runs(run.training.key for run in runs)
        finished_keys = finished.keys() - executor.rejections.keys()
        failed = [run for run in runs if run.training.key not in finished_keys]
        trained_count = len(attempted_keys - {run.key for run in failed})
        log.info(f"Trained {trained_count} of {len(runs)} runs; {len(failed)} failed.")
        keys = [run.training.key for run in failed]
        stored = zip(keys, store.read_run_results(keys), strict=True)
        results = (executor.rejections.get(key, result) for key, result in stored)
        _log_failures(failed, results, space, paths.data)
    elif attempted_keys:
        log.info(f"Trained {len(attempted_keys)} of {len(runs)} runs.")
    else:
        log.info(f"Nothing to do: all {len(runs)} runs were already finished.")
    return frame


def _log_failures(
    runs: Sequence[Run], results: Iterable[Result | None], space: Space, data_directory: Path | None
) -> None:
    """Log each distinct error of the failed `runs`, with a command that reproduces it."""
    run_by_error: dict[str, Run] = {}
    for run, result in zip(runs, results, strict=True):
        if result and result.error:
            run_by_error.setdefault(result.error.partition("\n")[0], run)
    resources = space.resources.model_dump(
        include={"device", "cpus", "timeout"}, by_alias=True, exclude_defaults=True
    )
    options = [f"--set={key}={value}" for key, value in resources.items()]
    if data_directory:
        options.append(f"--data={data_directory}")
    for error, run in list(run_by_error.items())[:_MAX_REPORTED_ERRORS]:
        log.error(f"{run.name} seed={run.seed} failed: {error}")
        log.error(f"  To repeat it: {run.command} {shlex.join(options)}".rstrip())


@dataclass(frozen=True)
class SweepEstimate:
    configuration_count: int
    run_count: int
    finished_run_count: int
    stage_counts: Counter[str]
    missing_stage_counts: Counter[str]
    absent_datasets: Sequence[str]
    resources: ResourceEstimate


def estimate_sweep(paths: Paths, space: Space) -> SweepEstimate:
    """Count the work without training or downloading. A search stops at its first new round."""
    store = Store(paths.store, paths.home)
    datasets = DatasetCache(paths, store, download=False)
    finished: dict[str, Result] = {}

    def look_up_results(runs: Sequence[Run]) -> Mapping[str, Result] | None:
        trainings = {run.training.key: run.training for run in runs}
        stored = store.read_finished_runs(trainings).items()
        finished.update({k: result for k, result in stored if is_current(trainings[k], result)})
        return finished if trainings.keys() <= finished.keys() else None

    runs = explore_space(space, datasets, look_up_results)
    unfinished = [run.training for run in runs if run.training.key not in finished]
    stages = list_ancestors(run.training for run in runs)
    missing = store.find_missing_stages(unfinished)
    measured = [
        (stage, result) for stage in stages if (result := store.read_stage_result(stage.key))
    ]
    measured += [(r.training, finished[r.training.key]) for r in runs if r.training.key in finished]
    return SweepEstimate(
        configuration_count=len({run.configuration_key for run in runs}),
        run_count=len(runs),
        finished_run_count=len(runs) - len(unfinished),
        stage_counts=Counter(stage.name for stage in stages if stage.entry),
        missing_stage_counts=Counter(stage.name for stage in missing),
        absent_datasets=sorted(datasets.missing_datasets),
        resources=estimate_resources([*missing, *unfinished], measured),
    )


def explore_space(space: Space, datasets: DatasetCache, execute: ExecuteRuns) -> list[Run]:
    """Pass the runs of a grid, or of each round of a search, to `execute`. Return all runs."""
    if space.options.search == "optuna":
        from ray_fair.engine.search import run_optuna_search

        return run_optuna_search(space, datasets, execute)
    runs = plan_grid(space, datasets.prepare_dataset)
    execute(runs)
    return runs
