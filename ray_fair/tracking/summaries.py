"""Derive the metrics of each configuration's record from its current runs."""

import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from ray_fair.core.stages import compute_digest
from ray_fair.tracking import records as tag
from ray_fair.tracking.experiment import Experiment
from ray_fair.tracking.records import MlflowRecord


def update_summaries(experiment: Experiment) -> None:
    """Update every configuration's record whose set of current runs has changed."""
    outdated_ids = experiment.find_outdated_runs()
    runs_by_parent = defaultdict(list)
    for run in experiment.runs:
        if run.run_id not in outdated_ids:
            runs_by_parent[run.tags[tag.PARENT]].append(run)
    for parent in experiment.configurations:
        _update_summary(experiment, parent, runs_by_parent[parent.run_id])


def _update_summary(
    experiment: Experiment, parent: MlflowRecord, runs: Sequence[MlflowRecord]
) -> None:
    members_digest = compute_digest(sorted(run.run_id for run in runs))
    if parent.tags.get(tag.MEMBERS) == members_digest:
        return
    finished_runs = [run for run in runs if run.status == tag.FINISHED]
    samples = defaultdict(list)
    for run in finished_runs:
        for name, value in run.scores.items():
            samples[name].append(value)
    metrics = {
        # MLflow cannot delete a metric, so one that no current run defines becomes NaN.
        **dict.fromkeys(parent.metrics, math.nan),
        "seeds": len(finished_runs),
        "failed_seeds": len(runs) - len(finished_runs),
        "collapsed_seeds": sum(run.tags[tag.COLLAPSED] == "true" for run in finished_runs),
        **{name: statistics.fmean(values) for name, values in samples.items()},
        **{f"{name}_std": statistics.pstdev(values) for name, values in samples.items()},
    }
    partial_counts = {k: len(v) for k, v in samples.items() if len(v) < len(finished_runs)}
    status = tag.FAILED if runs and not finished_runs else tag.FINISHED
    experiment.tracker.end_record(parent, status, time.time())
    experiment.set_replaced(parent, not runs)
    tags = {"ray_fair.seeds_if_fewer": json.dumps(partial_counts), tag.MEMBERS: members_digest}
    # `MEMBERS` marks the summary as complete, and a large batch is not written atomically.
    experiment.tracker.update_record(parent, metrics=metrics)
    experiment.set_tags(parent, tags)
