"""An in-memory index of one MLflow experiment, which concurrent commands can share."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from filelock import FileLock

from ray_fair.core.paths import Paths
from ray_fair.core.stages import compute_digest
from ray_fair.tracking import records as tag
from ray_fair.tracking.client import Tracker
from ray_fair.tracking.projects import (
    ORIGIN_TAG,
    SpaceOrigin,
    choose_experiment_name,
    find_experiment,
    get_origin,
)
from ray_fair.tracking.records import MlflowRecord
from ray_fair.tracking.versions import (
    ExperimentContent,
    encode_version_tag,
    find_outdated_runs,
    get_version_tag_name,
)


class Experiment:
    """The experiment of a space, created if absent. Call its methods inside `acquire_lock`."""

    def __init__(self, paths: Paths, origin: SpaceOrigin) -> None:
        self.tracker = Tracker(paths)
        self.previous_origin: SpaceOrigin | None = origin
        """The value of `ORIGIN_TAG` when the experiment was opened."""
        with self.tracker.lock_experiments():
            experiments = self.tracker.list_experiments()
            if info := find_experiment(experiments, origin):
                self._id, self.previous_origin = info.experiment_id, get_origin(info)
            else:
                name = choose_experiment_name(experiments, origin)
                self._id = self.tracker.create_experiment(name, {ORIGIN_TAG: origin.to_json()})
        self._token_path = paths.home / "locks" / compute_digest(self._id)
        self._lock = FileLock(self._token_path.with_suffix(".lock"))
        self._token: str | None = None
        self._records_by_key: dict[str, list[MlflowRecord]] = defaultdict(list)
        self.tags: dict[str, str] = {}

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Acquire this home's file lock, and reload the index if another command held the lock.

        Raises:
            RunError: If MLflow or the disk fails inside the block.
        """
        with self.tracker.translate_write_errors(), self._lock:
            # After an exception the index may be incomplete, so the next acquisition reloads it.
            token, self._token = self._token, None
            if not self._token_path.exists() or self._token_path.read_text() != token:
                self._load_index()
                token = uuid.uuid4().hex
                self._token_path.write_text(token)
            yield
            self._token = token

    @property
    def runs(self) -> list[MlflowRecord]:
        """The finished and failed runs, including outdated ones."""
        return [record for record in self._list_records() if record.is_ended_run]

    @property
    def configurations(self) -> list[MlflowRecord]:
        return [r for r in self._list_records() if r.tags[tag.KIND] == "configuration"]

    def find_outdated_runs(self) -> set[str]:
        return find_outdated_runs([ExperimentContent(self.tags, self._list_records())])

    def find_records(self, key: str, slot: str | None = None) -> list[MlflowRecord]:
        """Return the records with `key` and either `slot` or no slot, oldest first."""
        records = self._records_by_key.get(key, [])
        return [record for record in records if record.tags.get(tag.SLOT, slot) == slot]

    def find_newest_record(self, key: str, slot: str | None = None) -> MlflowRecord | None:
        return next(reversed(self.find_records(key, slot)), None)

    def create_record(self, name: str, tags: Mapping[str, str], start_time: float) -> MlflowRecord:
        record = self.tracker.create_record(self._id, name, tags, start_time)
        self._records_by_key[tags[tag.KEY]].append(record)
        return record

    def delete_record(self, record: MlflowRecord) -> None:
        self.tracker.delete_record(record)
        self._records_by_key[record.tags[tag.KEY]].remove(record)

    def set_tags(self, record: MlflowRecord, tags: Mapping[str, str]) -> None:
        """Write those of `tags` that differ from the record's."""
        if changes := {name: text for name, text in tags.items() if record.tags.get(name) != text}:
            self.tracker.update_record(record, tags=changes)

    def set_replaced(self, record: MlflowRecord, is_replaced: bool) -> None:
        if record.is_replaced != is_replaced:
            self.set_tags(record, {tag.REPLACED: str(is_replaced).lower()})

    def set_experiment_tag(self, name: str, value: str) -> None:
        if self.tags.get(name) != value:
            self.tracker.set_experiment_tag(self._id, name, value)
            self.tags[name] = value

    def set_version(self, component: str, version: str) -> None:
        """Make `version` the current version of `component`."""
        value = encode_version_tag(version, time.time())
        self.set_experiment_tag(get_version_tag_name(component), value)

    def _load_index(self) -> None:
        self.tags = self.tracker.read_experiment_tags(self._id)
        self._records_by_key.clear()
        for record in self.tracker.iterate_records(self._id):
            record.compact_fields()
            self._records_by_key[record.tags[tag.KEY]].append(record)

    def _list_records(self) -> list[MlflowRecord]:
        return [record for records in self._records_by_key.values() for record in records]
