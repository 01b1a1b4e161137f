"""Determine the state of each run of a space from the store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ray_fair.core.paths import Paths
from ray_fair.core.results import Result
from ray_fair.core.stages import list_ancestors
from ray_fair.engine.sweep import explore_space
from ray_fair.plugins.dependencies import is_current
from ray_fair.spaces.plan import Run
from ray_fair.spaces.space import Space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.heartbeat import read_running_keys
from ray_fair.storage.store import Store

STATES = DONE, RUNNING, FAILED, PENDING = ("done", "running", "failed", "pending")


@dataclass(frozen=True)
class SweepStatus:
    runs: Mapping[str, Sequence[Run]]
    """By state."""
    errors: Mapping[str, str]
    """The error message of each failed run, by its key."""
    running_stages: Counter[str]
    absent_datasets: Sequence[str]


def read_sweep_status(paths: Paths, space: Space) -> SweepStatus:
    """Train and download nothing. A search is replayed up to its first unfinished round."""
    store = Store(paths.store, paths.home)
    datasets = DatasetCache(paths, store, download=False)
    # Read first, so that a run that ends during this call is done and not pending.
    active_keys = read_running_keys(store.files)
    results: dict[str, Result] = {}

    def read_results(runs: Sequence[Run]) -> Mapping[str, Result] | None:
        trainings = {run.training.key: run.training for run in runs}
        for key, result in store.read_ended_runs(trainings):
            is_final = (
                key not in active_keys if result.error else is_current(trainings[key], result)
            )
            if is_final:
                results[key] = result
        return results if trainings.keys() <= results.keys() else None

    runs = explore_space(space, datasets, read_results)
    runs_by_state: dict[str, list[Run]] = {state: [] for state in STATES}
    errors = {}
    for run in runs:
        result = results.get(run.training.key)
        if result is None:
            state = RUNNING if run.training.key in active_keys else PENDING
        elif result.error:
            state, errors[run.key] = FAILED, result.error
        else:
            state = DONE
        runs_by_state[state].append(run)
    stages = list_ancestors(run.training for run in runs)
    return SweepStatus(
        runs=runs_by_state,
        errors=errors,
        running_stages=Counter(stage.name for stage in stages if stage.key in active_keys),
        absent_datasets=sorted(datasets.missing_datasets),
    )
