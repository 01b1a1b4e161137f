"""The `sweep` command."""

import logging
import shlex
from argparse import Namespace
from typing import Any

from rich import filesize

from ray_fair.cli import EXIT_FAILURE
from ray_fair.cli.parser import parse_overrides, resolve_paths
from ray_fair.core.paths import (
    DEFAULT_HOME,
    Paths,
    get_absolute_path,
    get_database_uri,
    redact_credentials,
)
from ray_fair.engine import sweep as sweeps
from ray_fair.engine.estimates import ResourceEstimate
from ray_fair.spaces.space import Space, load_space
from ray_fair.spaces.values import Range

log = logging.getLogger("ray_fair")


def run_sweep_command(arguments: Namespace) -> int:
    """Run or estimate a sweep, print its summary, and return the exit status."""
    space, paths = load_space_from_arguments(arguments), resolve_paths(arguments)
    if arguments.dry_run:
        print(format_sweep_estimate(space, sweeps.estimate_sweep(paths, space)))
        return 0
    store = redact_credentials(paths.store)
    log.info(f"Sweeping {space.name}. Store: {store}. MLflow: {paths.redacted_tracking_uri}")
    runs = sweeps.run_sweep(paths, space)

    from ray_fair.report.render.terminal import format_summary

    objectives = space.get_objectives(space.cells[0]) if space.options.search == "optuna" else None
    range_keys = [
        key for cell in space.cells for key, values in cell.items() if isinstance(values, Range)
    ]
    print(format_summary(runs, objectives, range_keys), flush=True)
    log.info(f"\nTo compare the runs: {_format_ui_command(paths)}")
    return 0 if (runs["status"] == "finished").all() else EXIT_FAILURE


def load_space_from_arguments(arguments: Namespace) -> Space:
    """Load the space that `arguments` names, with its profile, overrides and options."""
    return load_space(
        arguments.space,
        arguments.profile,
        parse_overrides(arguments),
        _get_space_options(arguments),
    )


def _get_space_options(arguments: Namespace) -> dict[str, Any]:
    names = ("seeds", "search", "trials", "search_seed", "prune")
    options = {name: vars(arguments)[name] for name in names if vars(arguments)[name] is not None}
    if arguments.objective:
        objective_parts = [objective.partition(":") for objective in arguments.objective]
        options["objectives"] = {name: direction or None for name, _, direction in objective_parts}
    return options


def format_sweep_estimate(space: Space, estimate: sweeps.SweepEstimate) -> str:
    """Format `estimate`, the remaining work of `space`, as the output of `--dry-run`."""
    finished_count = estimate.finished_run_count
    pending_count = estimate.run_count - finished_count
    lines = [
        f"{space.name}: {estimate.configuration_count} configurations × {len(space.seeds)} seeds",
        f"runs: {estimate.run_count} ({finished_count} done, {pending_count} to train)",
        *(
            f"{name} stages: {stage_count} ({estimate.missing_stage_counts[name]} to compute)"
            for name, stage_count in estimate.stage_counts.items()
        ),
        *(f"{name} is not here yet, and will be downloaded" for name in estimate.absent_datasets),
    ]
    if pending_count:
        lines += _format_resources(estimate.resources)
    if pending_count and space.options.search == "optuna":
        lines.append(
            "These counts cover the search's rounds so far. Later rounds depend on their results, "
            f"up to {space.options.trials} trials for each dataset, method and attack."
        )
    return "\n".join(lines)


def _format_resources(resources: ResourceEstimate) -> list[str]:
    units = [(3600, "hours"), (60, "minutes"), (1, "seconds")]
    unit_seconds, unit = next(
        (pair for pair in units if resources.seconds >= 2 * pair[0]), units[-1]
    )
    duration_text = f"{resources.seconds / unit_seconds:,.0f} {unit}"
    memory_text = filesize.decimal(resources.memory_bytes)
    basis = "from finished work" if resources.is_measured else "a rough guess for one CPU core"
    return [
        f"time: about {duration_text}, divided among the workers ({basis})",
        f"disk: about {filesize.decimal(resources.disk_bytes)}, with MLflow's records",
        f"memory: at least {memory_text} for a worker, excluding libraries",
    ]


def _format_ui_command(paths: Paths) -> str:
    if paths.tracking_uri.startswith("http"):
        return paths.redacted_tracking_uri
    if paths.tracking_uri != get_database_uri(paths.home):
        return shlex.join(["ray-fair", "ui", "--tracking-uri", paths.redacted_tracking_uri])
    home_option = (
        ["--home", str(paths.home)] if paths.home != get_absolute_path(DEFAULT_HOME) else []
    )
    return shlex.join(["ray-fair", "ui", *home_option])
