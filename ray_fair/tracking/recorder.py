"""Record runs, their configurations and their stages, each exactly once."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_fair.core.paths import Paths, redact_credentials
from ray_fair.core.registry import Params
from ray_fair.core.results import Curves, Result
from ray_fair.core.stages import Stage, list_ancestors
from ray_fair.plugins.dependencies import get_input_versions
from ray_fair.spaces.plan import PrepareDataset, Run
from ray_fair.spaces.space import SINGLE_RUNS, Space
from ray_fair.tracking import records as tag
from ray_fair.tracking.current_versions import read_current_versions
from ray_fair.tracking.experiment import Experiment
from ray_fair.tracking.projects import ORIGIN_TAG, SpaceOrigin
from ray_fair.tracking.records import FAILED, FINISHED, MlflowRecord
from ray_fair.tracking.relocation import relocate_files, relocate_project
from ray_fair.tracking.summaries import update_summaries
from ray_fair.tracking.versions import get_observed_version, get_versions

log = logging.getLogger("ray_fair")
_MAX_ERROR_LENGTH = 5000
_MAX_LISTED_COMPONENTS = 3


class Recorder:
    """Writes to the experiment of one space, for one command.

    Every method can be repeated or interrupted: a record is ended after its last write, and an
    unended run is recorded again. Methods raise `RunError` if MLflow cannot be written.
    """

    def __init__(self, paths: Paths, space: Space, prepare: PrepareDataset | None = None) -> None:
        """Open the experiment. `prepare` detects edits of dataset files that no run here reads."""
        self._paths, self._space = paths, space
        # Single runs span all projects, whose dataset files are too many to read on every run.
        self._prepare = None if space.name == SINGLE_RUNS else prepare
        self._origin = SpaceOrigin.create(paths, space.name, space.path)
        self._experiment = Experiment(paths, self._origin)
        self._tracker = self._experiment.tracker
        self._observed_components: set[str] = set()
        self._pending_confirmations: dict[tuple[str, str], tuple[Run, float]] = {}
        self._last_logged_steps: dict[tuple[str, str], int] = {}

    def is_server_available(self) -> bool:
        """Return whether MLflow responds to a request."""
        return self._tracker.is_available()

    def record_runs(self, results: Iterable[tuple[Run, Result]]) -> None:
        """Record each run unless an equal record exists, and make its versions current."""
        with self._acquire_lock():
            for run, result in results:
                tags = self._get_run_tags(run, result)
                self._observe_versions(run, tags)
                record = self._reuse_record(run, result, tags) or self._create_run(
                    run, result, tags
                )
                for other in self._experiment.find_records(run.key, run.slot):
                    self._experiment.set_replaced(other, other is not record)
                self._pending_confirmations[run.configuration_key, run.slot] = run, time.time()

    def update_configurations(self) -> None:
        """Check the versions that other runs used, and update the records of configurations."""
        with self._acquire_lock():
            experiment = self._experiment
            versions = read_current_versions(
                experiment.runs, self._observed_components, self._prepare
            )
            for component, version in versions.items():
                if get_observed_version(experiment.tags, component) != version:
                    experiment.set_version(component, version)
            self._confirm_configurations()
            update_summaries(experiment)

    def log_stage_curves(self, stage: Stage, curves: Curves) -> None:
        """Log the points of a running stage's `curves` that are not logged yet."""
        with self._acquire_lock():
            self._log_new_points(self._ensure_stage_record(stage, time.time()), curves)

    def record_stage(self, stage: Stage, result: Result) -> None:
        with self._acquire_lock():
            record = self._ensure_stage_record(stage, result.ended - result.seconds)
            if record.status != FINISHED:
                self._log_new_points(record, result.curves)
                tags = _get_environment_tags(result) | self._get_outcome_tags(result)
                self._tracker.update_record(record, metrics=self._get_metrics(result), tags=tags)
                self._tracker.end_record(record, _get_status(result), result.ended)

    def get_records(self, runs: Iterable[Run]) -> list[MlflowRecord]:
        """Return the current records of `runs`, and log how many runs are outdated."""
        with self._acquire_lock():
            outdated_ids = self._experiment.find_outdated_runs()
            if outdated_ids:
                self._log_outdated_runs(outdated_ids)
            records = [
                record
                for run in runs
                for record in self._experiment.find_records(run.key, run.slot)
                if record.is_ended_run and not record.is_replaced
            ]
            current = [record for record in records if record.run_id not in outdated_ids]
            if outdated_count := len(set(map(_get_key, records)) - set(map(_get_key, current))):
                log.warning(
                    f"An input changed during the sweep, so {outdated_count} of its runs are "
                    "outdated and omitted. Sweep again to train them."
                )
            return current

    def _log_outdated_runs(self, run_ids: set[str]) -> None:
        components = {
            component
            for record in self._experiment.runs
            if record.run_id in run_ids
            for component, version in get_versions(record).items()
            if get_observed_version(self._experiment.tags, component) not in (None, version)
        }
        message = f"Outdated runs of {self._space.name}, now hidden: {len(run_ids)}."
        if components:
            message += f" Changed: {', '.join(sorted(components)[:_MAX_LISTED_COMPONENTS])}."
        log.info(message)

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        """Lock the experiment. The first call also updates it to the space file's current path."""
        experiment, origin = self._experiment, self._origin
        with experiment.acquire_lock():
            if (previous := experiment.previous_origin) != origin:
                if previous and previous.path and origin.path and previous.path != origin.path:
                    relocate_project(
                        experiment, Path(previous.path).parent, Path(origin.path).parent
                    )
                experiment.set_experiment_tag(ORIGIN_TAG, origin.to_json())
                experiment.previous_origin = origin
            yield

    def _observe_versions(self, run: Run, tags: dict[str, str]) -> None:
        # Older records name a user's method without its directory, and this outdates them.
        versions = {f"{key}={run.values[key]}": "unknown" for key in run.locations}
        versions |= get_versions(MlflowRecord("", "", 0, tags, {}, {}))
        changes = {
            component: version
            for component, version in versions.items()
            if component not in self._observed_components
            or get_observed_version(self._experiment.tags, component) != version
        }
        relocate_files(self._experiment, changes)
        for component, version in changes.items():
            self._experiment.set_version(component, version)
            self._observed_components.add(component)

    def _confirm_configurations(self) -> None:
        """Timestamp the configurations of this command, and nest all of their runs under them."""
        parent_ids = {}
        for identity, (run, timestamp) in self._pending_confirmations.items():
            parent = self._ensure_configuration_record(run, timestamp)
            self._experiment.set_tags(parent, {tag.CONFIRMED: f"{timestamp * 1000:.3f}"})
            parent_ids[identity] = parent.run_id
        for record in self._experiment.runs:
            if parent_id := parent_ids.get((record.tags[tag.CONFIGURATION], record.tags[tag.SLOT])):
                self._experiment.set_tags(record, {tag.PARENT: parent_id})
        self._pending_confirmations.clear()

    def _reuse_record(
        self, run: Run, result: Result, tags: Mapping[str, str]
    ) -> MlflowRecord | None:
        """Return a record that equals `result`, and delete the unfinished ones that differ."""
        equal_record = None
        for record in self._experiment.find_records(run.key, run.slot):
            if (
                record.status == _get_status(result)
                and record.tags.get(tag.ERROR) == tags.get(tag.ERROR)
                and record.tags.get(tag.INPUT_VERSIONS) == tags.get(tag.INPUT_VERSIONS)
                and record.scores == result.metrics
            ):
                equal_record = record
            elif record.status != FINISHED:
                self._experiment.delete_record(record)
        if equal_record:
            # An older record may lack some of these tags, or have them truncated.
            self._experiment.set_tags(equal_record, tags)
        return equal_record

    def _create_run(self, run: Run, result: Result, tags: Mapping[str, str]) -> MlflowRecord:
        start_time, resources = result.ended - result.seconds, self._space.resources
        identity = {
            tag.KIND: "run",
            tag.KEY: run.key,
            tag.SLOT: run.slot,
            tag.PARENT: self._ensure_configuration_record(run, start_time).run_id,
        }
        record = self._experiment.create_record(f"{run.name} seed={run.seed}", identity, start_time)
        stage_tags = {}
        for stage in list_ancestors([run.training]):
            stage_tags[tag.STAGE_PREFIX + stage.name] = stage.key
            if stage_record := self._experiment.find_newest_record(stage.key):
                stage_tags[f"ray_fair.stage_run.{stage.name}"] = stage_record.run_id
        seconds_by_key = {**result.stage_seconds, run.training.key: result.seconds}
        self._tracker.update_record(
            record,
            params={
                **run.values,
                **resources.model_dump(by_alias=True, exclude_none=True),
                "device": result.environment.get("device", resources.device),
                "seed": run.seed,
                "profile": self._space.profile or "",
            },
            metrics=self._get_metrics(result),
            curves=result.curves,
            tags={
                **tags,
                **stage_tags,
                **_get_environment_tags(result),
                tag.CO2E: json.dumps(
                    {k: resources.estimate_grams(v) for k, v in seconds_by_key.items()}
                ),
                "ray_fair.command": run.command,
                "ray_fair.training": run.training.key,
            },
        )
        self._tracker.end_record(record, _get_status(result), result.ended)
        record.compact_fields()
        return record

    def _get_run_tags(self, run: Run, result: Result) -> dict[str, str]:
        """Return the tags that depend only on `run` and its outcome, and not on the machine."""
        stages = [*list_ancestors([run.training]), run.training]
        tags = {
            tag.VALUES: json.dumps(run.values),
            tag.DEFAULTS: json.dumps(sorted(run.default_keys)),
            tag.CONFIGURATION: run.configuration_key,
            tag.SPLIT: json.dumps(run.training.split),
            tag.COLLAPSED: json.dumps(result.collapsed),
            tag.DATA_CHECKSUM: run.data_checksum,
            tag.STAGE_VERSIONS: json.dumps({stage.name: stage.version for stage in stages}),
            tag.CHOICE_VERSIONS: json.dumps(run.choice_versions, sort_keys=True),
            **self._get_outcome_tags(result),
        }
        if run.locations:
            tags[tag.LOCATIONS] = json.dumps(run.locations)
        if input_versions := get_input_versions(result):
            tags[tag.INPUT_VERSIONS] = json.dumps(input_versions, sort_keys=True)
        return tags

    def _get_outcome_tags(self, result: Result) -> dict[str, str]:
        tags = {}
        if result.groups:
            tags[tag.GROUPS] = json.dumps(result.groups)
        if result.notes:
            tags[tag.NOTES] = json.dumps(result.notes)
        if result.error:
            uris = [self._paths.tracking_uri, self._paths.store]
            tags[tag.ERROR] = redact_credentials(result.error, uris)[:_MAX_ERROR_LENGTH]
        return tags

    def _get_metrics(self, result: Result) -> dict[str, float]:
        costs = (result.seconds, self._space.resources.estimate_grams(result.worker_seconds))
        return {**result.metrics, **dict(zip(tag.COSTS, costs, strict=True))}

    def _ensure_configuration_record(self, run: Run, start_time: float) -> MlflowRecord:
        record = self._experiment.find_newest_record(run.configuration_key, run.slot)
        identity = {tag.KIND: "configuration", tag.KEY: run.configuration_key, tag.SLOT: run.slot}
        record = record or self._experiment.create_record(run.name, identity, start_time)
        self._experiment.set_tags(record, identity)
        if not record.params:
            self._tracker.update_record(record, params=run.values)
        return record

    def _ensure_stage_record(self, stage: Stage, start_time: float) -> MlflowRecord:
        record = self._experiment.find_newest_record(stage.key)
        if record and record.status == FAILED:
            self._experiment.delete_record(record)
        elif record:
            return record
        parent_tags = {
            tag.STAGE_PREFIX + parent.name: parent.key for parent in list_ancestors([stage])
        }
        identity = {tag.KIND: "stage", tag.KEY: stage.key, **parent_tags}
        name = f"{stage.name} [{stage.key[:4]}]"
        record = self._experiment.create_record(name, identity, start_time)
        self._tracker.update_record(record, params=_flatten_settings(stage.settings, "stage"))
        return record

    def _log_new_points(self, record: MlflowRecord, curves: Curves) -> None:
        last_steps = self._last_logged_steps
        new_curves = {
            name: points
            for name, curve in curves.items()
            if (points := [p for p in curve if p[0] > last_steps.get((record.run_id, name), -1)])
        }
        if record.status != FINISHED and new_curves:
            self._tracker.update_record(record, curves=new_curves)
            last_steps |= {(record.run_id, name): c[-1][0] for name, c in new_curves.items()}


def _get_key(record: MlflowRecord) -> str:
    return record.tags[tag.KEY]


def _get_status(result: Result) -> str:
    return FAILED if result.error else FINISHED


def _get_environment_tags(result: Result) -> dict[str, str]:
    return {tag.ENVIRONMENT_PREFIX + name: value for name, value in result.environment.items()}


def _flatten_settings(settings: Any, prefix: str) -> dict[str, Any]:
    """Flatten nested mappings and `Params` into dotted keys under `prefix`."""
    if isinstance(settings, Params):
        settings = settings.model_dump(by_alias=True)
    if not isinstance(settings, Mapping):
        return {prefix: settings}
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        flat_settings |= _flatten_settings(value, f"{prefix}.{key}")
    return flat_settings
