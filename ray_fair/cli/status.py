"""The `status` command."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from ray_fair.cli.parser import resolve_paths
from ray_fair.cli.sweep import load_space_from_arguments
from ray_fair.engine.status import DONE, FAILED, RUNNING, read_sweep_status
from ray_fair.spaces.plan import Run

_MAX_LISTED_RUNS = 5


def print_status(arguments: Namespace) -> None:
    """Print the number of runs in each state, and name the running and failed ones."""
    space = load_space_from_arguments(arguments)
    status = read_sweep_status(resolve_paths(arguments), space)
    state_counts = ", ".join(f"{len(runs)} {state}" for state, runs in status.runs.items())
    lines = [f"{space.name}: {state_counts}"]
    if status.running_stages:
        stage_counts = (
            f"{stage_count} × {name}" for name, stage_count in status.running_stages.items()
        )
        lines.append(f"running stages: {', '.join(stage_counts)}")
    if status.runs[RUNNING]:
        lines += ["running:", *_format_runs(status.runs[RUNNING])]
    runs_by_error = defaultdict(list)
    for run in status.runs[FAILED]:
        runs_by_error[status.errors[run.key].partition("\n")[0]].append(run)
    for error, runs in runs_by_error.items():
        lines += [f"failed: {error}", *_format_runs(runs)]
    lines += [
        f"{name} is not on this machine, so its runs count as pending. Get it with `ray-fair data`."
        for name in status.absent_datasets
    ]
    has_unfinished_runs = any(runs for state, runs in status.runs.items() if state != DONE)
    if space.options.search == "optuna" and has_unfinished_runs:
        lines.append("These are the search's rounds so far. Later rounds depend on their results.")
    print("\n".join(lines))


def _format_runs(runs: Sequence[Run]) -> list[str]:
    lines = [f"  {run.name} seed={run.seed}" for run in runs[:_MAX_LISTED_RUNS]]
    if len(runs) > _MAX_LISTED_RUNS:
        lines.append(f"  and {len(runs) - _MAX_LISTED_RUNS} more")
    return lines
