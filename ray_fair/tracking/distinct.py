"""Combine the runs of several spaces in one table, in which a shared run appears once."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import pandas as pd

from ray_fair.core.paths import Paths
from ray_fair.core.results import ANPO_CHECKPOINT_COUNT, downsample_curve
from ray_fair.tracking import records as tag
from ray_fair.tracking.dataframes import build_results_frame, get_display_values
from ray_fair.tracking.reader import RecordReader
from ray_fair.tracking.records import FINISHED, ExperimentInfo, MlflowRecord
from ray_fair.tracking.versions import get_versions

_ANPO_CURVES = ("val_auc", "val_dp_m", "val_eo_m")
_ADDED_COLUMNS = ["settings", "versions", "spaces", "experiment"]


def read_distinct_runs(paths: Paths, spaces: Sequence[str] = ()) -> pd.DataFrame:
    """Read the runs of `spaces`, given by name or path, or else of all spaces.

    Returns:
        The columns of `build_results_frame` from `seed` on, with `replaced` true for outdated
        runs, and these:
        `settings` and `versions` as JSON, `spaces` with the names of the experiments that hold
        the run joined by `/`, and `experiment` with the id of the one that `run_id` is from.
        `attrs["spaces"]` lists the experiment names that `spaces` resolved to.
    """
    reader = RecordReader(paths)
    experiments = sorted(reader.resolve_experiments(spaces), key=lambda e: e.name)
    copies_by_run: dict[tuple[str, str], list[tuple[ExperimentInfo, MlflowRecord]]] = defaultdict(
        list
    )
    stages = {}
    for experiment, records in zip(experiments, reader.read_records(experiments), strict=True):
        for record in records:
            if record.is_ended_run:
                identity = record.tags[tag.KEY], record.tags[tag.SLOT]
                copies_by_run[identity].append((experiment, record))
            elif record.tags[tag.KIND] == "stage" and record.status == FINISHED:
                stages[record.tags[tag.KEY]] = record

    @cache
    def read_stage_metrics(name: str, key: str | None) -> Mapping[str, float]:
        if key not in stages:
            return {}
        if name == "anpo":
            return _read_checkpoint_metrics(reader, stages[key])
        return _compute_kept_fractions(stages[key])

    runs, origins = [], []
    for copies in copies_by_run.values():
        experiment, run = max(copies, key=lambda copy: _get_copy_priority(copy[1]))
        for name in ("reference", "anpo"):
            if stage_metrics := read_stage_metrics(name, run.tags.get(tag.STAGE_PREFIX + name)):
                run = replace(run, metrics={**run.metrics, **stage_metrics})
        runs.append(run)
        origins.append(
            ("/".join(dict.fromkeys(e.name for e, _ in copies)), experiment.experiment_id)
        )

    added_rows = {
        run.run_id: (json.dumps(values), json.dumps(get_versions(run)), *origin)
        for run, values, origin in zip(runs, get_display_values(runs), origins, strict=True)
    }
    frame = build_results_frame(runs).loc[:, "seed":]
    rows = [added_rows[run_id] for run_id in frame["run_id"]]
    frame[_ADDED_COLUMNS] = pd.DataFrame(rows, columns=_ADDED_COLUMNS)
    frame.attrs["spaces"] = [experiment.name for experiment in experiments] if spaces else []
    return frame


def _get_copy_priority(run: MlflowRecord) -> tuple[bool, bool, int]:
    return not run.is_replaced, run.status == FINISHED, run.start_time


def _compute_kept_fractions(reference: MlflowRecord) -> dict[str, float]:
    """Return the fraction of each kind of training pair whose label FSED kept."""
    counts = reference.metrics
    kinds = [name.removeprefix("pairs_") for name in counts if name.startswith("pairs_")]
    return {
        f"kept_{kind}": counts[f"kept_{kind}"] / pair_count
        for kind in kinds
        if (pair_count := counts[f"pairs_{kind}"])
    }


def _read_checkpoint_metrics(reader: RecordReader, anpo: MlflowRecord) -> dict[str, float]:
    """Return the link head's validation metrics during ANPO, indexed by checkpoint."""
    curves = {name: reader.tracker.read_curve(anpo, name) for name in _ANPO_CURVES}
    metrics = {
        f"anpo_{name}_{index}": value
        for name, values in curves.items()
        for index, (_, value) in enumerate(downsample_curve(values, ANPO_CHECKPOINT_COUNT))
    }
    if len(curves["val_auc"]) > 1:
        metrics["anpo_auc_spread"] = statistics.pstdev(curves["val_auc"])
    return metrics
