"""Read experiments from MLflow, without importing it if its database is a SQLite file."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ray_fair.core.paths import Paths
from ray_fair.tracking import records as tag
from ray_fair.tracking import sqlite
from ray_fair.tracking.projects import resolve_experiment
from ray_fair.tracking.records import ExperimentInfo, MlflowRecord
from ray_fair.tracking.versions import ExperimentContent, find_outdated_runs

if TYPE_CHECKING:
    from ray_fair.tracking.client import Tracker


class RecordReader:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._sqlite_experiments = sqlite.read_experiments(paths.tracking_uri)

    @cached_property
    def tracker(self) -> Tracker:
        from ray_fair.tracking.client import Tracker

        return Tracker(self._paths)

    def resolve_experiments(self, spaces: Sequence[str]) -> list[ExperimentInfo]:
        """Return the experiments of `spaces`, given by name or path, or else all active ones."""
        experiments = self._sqlite_experiments or self.tracker.list_experiments()
        if not spaces:
            return [experiment for experiment in experiments if not experiment.is_deleted]
        matches = (resolve_experiment(experiments, self._paths, space) for space in spaces)
        return list({experiment.name: experiment for experiment in matches}.values())

    def read_records(self, experiments: Sequence[ExperimentInfo]) -> list[list[MlflowRecord]]:
        """Return the ended records of each experiment, with `is_replaced` set on outdated runs."""
        record_lists = [self._read_ended_records(e.experiment_id) for e in experiments]
        pairs = zip(experiments, record_lists, strict=True)
        outdated_ids = find_outdated_runs([ExperimentContent(e.tags, r) for e, r in pairs])
        for records in record_lists:
            for record in records:
                if record.run_id in outdated_ids:
                    record.tags[tag.REPLACED] = "true"
        return record_lists

    def _read_ended_records(self, experiment_id: str) -> list[MlflowRecord]:
        if self._sqlite_experiments:
            return sqlite.read_ended_records(self._paths.tracking_uri, experiment_id)
        return self.tracker.read_ended_records(experiment_id)
