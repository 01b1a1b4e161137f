"""Decide which runs are outdated.

A run depends on *components*: its dataset, its methods, the code of its stages, and the inputs that
a user's method read. Each experiment has a tag per component with the version that a command last
observed. A run is outdated if it used another version of any component.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ray_fair.core.paths import get_file_path
from ray_fair.core.stages import compute_digest
from ray_fair.tracking import records as tag
from ray_fair.tracking.records import MlflowRecord
from ray_fair.tracking.settings_index import SettingsIndex

METHOD_KEYS = ("model", "attack", "setting", "defense", "encoder", "decoder")
_VERSION_TAG_PREFIX = "ray_fair.version."
_SOURCE_TAGS = (
    tag.VALUES,
    tag.LOCATIONS,
    tag.DATA_CHECKSUM,
    tag.STAGE_VERSIONS,
    tag.CHOICE_VERSIONS,
    tag.INPUT_VERSIONS,
)
_KEYS_BY_FINAL_STAGE = {"node": ("model",), "link_prediction": ("encoder", "decoder")}
"""The version of a final stage is that of its metrics, then those of these keys, joined by dots."""


@dataclass(frozen=True)
class ExperimentContent:
    tags: Mapping[str, str]
    records: Sequence[MlflowRecord]


def get_versions(record: MlflowRecord) -> Mapping[str, str]:
    """Return the version of each component that the run `record` used."""
    return _parse_versions(tuple(map(record.tags.get, _SOURCE_TAGS)))


def get_dataset_component(values: Mapping[str, Any]) -> str:
    """Return the dataset's component name, with a digest of its options if it is built in."""
    if get_file_path(values["dataset"]):
        return f"dataset={values['dataset']}"
    options = {k: v for k, v in values.items() if k == "protocol" or k.startswith("dataset.")}
    has_text = "decoder" in values or values.get("encoder", "shallow") != "shallow"
    return f"dataset={values['dataset']} {compute_digest([options, has_text])[:8]}"


@cache
def get_version_tag_name(component: str) -> str:
    return _VERSION_TAG_PREFIX + compute_digest(component)


def encode_version_tag(version: str, timestamp: float) -> str:
    return json.dumps([timestamp, version])


def get_observed_version(experiment_tags: Mapping[str, str], component: str) -> str | None:
    text = experiment_tags.get(get_version_tag_name(component))
    return json.loads(text)[1] if text else None


def find_outdated_runs(experiments: Sequence[ExperimentContent]) -> set[str]:
    """Return the ids of the ended runs that a table of `experiments` must not show."""
    runs = _sort_runs_by_confirmation(experiments)
    candidate_ids = {run_id for e in experiments for run_id in _find_distinct_run_ids(e.records)}
    candidates = [run for run in runs if run.run_id in candidate_ids]
    current_versions = _find_current_versions(experiments, candidates)
    candidates = [
        run for run in candidates if get_versions(run).items() <= current_versions.items()
    ]
    return {run.run_id for run in runs} - {run.run_id for run in _drop_superseded_runs(candidates)}


def _sort_runs_by_confirmation(experiments: Iterable[ExperimentContent]) -> list[MlflowRecord]:
    """Return the ended runs, ordered by when a command last planned their configuration."""
    records = [record for experiment in experiments for record in experiment.records]
    timestamps = {
        r.run_id: float(r.tags[tag.CONFIRMED]) for r in records if tag.CONFIRMED in r.tags
    }
    return sorted(
        (record for record in records if record.is_ended_run),
        key=lambda run: timestamps.get(run.tags.get(tag.PARENT, ""), run.start_time),
    )


def _find_distinct_run_ids(records: Iterable[MlflowRecord]) -> Iterable[str]:
    """Return one id for each run. Two machines may have recorded a run at the same time."""
    runs = [record for record in records if record.is_ended_run and not record.is_replaced]
    runs.sort(key=lambda run: run.status == tag.FINISHED)
    return {(run.tags[tag.KEY], run.tags.get(tag.SLOT)): run.run_id for run in runs}.values()


def _find_current_versions(
    experiments: Sequence[ExperimentContent], runs: Iterable[MlflowRecord]
) -> dict[str, str]:
    """Take each version from the newest experiment tag, or else from the last of `runs`."""
    versions: dict[str, str] = {}
    for run in runs:
        versions.update(get_versions(run))
    for component in versions:
        name = get_version_tag_name(component)
        if observations := [json.loads(e.tags[name]) for e in experiments if name in e.tags]:
            _, versions[component] = max(observations)
    return versions


def _drop_superseded_runs(runs: Sequence[MlflowRecord]) -> Iterator[MlflowRecord]:
    """Of configurations with the same settings, keep the one that is last in `runs`.

    Such configurations can differ without a change of version, if a parameter was added.
    """
    last_indices = {_get_slot_and_configuration(run): index for index, run in enumerate(runs)}
    last_runs = [runs[index] for index in sorted(last_indices.values())]
    settings_index, configuration_by_slot = SettingsIndex(last_runs), dict[str, str]()
    for run in last_runs:
        for slot in settings_index.find_slots(run):
            configuration_by_slot[slot] = run.tags[tag.CONFIGURATION]
    for run in runs:
        slot, configuration = _get_slot_and_configuration(run)
        if configuration_by_slot[slot] == configuration:
            yield run


def _get_slot_and_configuration(run: MlflowRecord) -> tuple[str, str]:
    return run.tags[tag.SLOT], run.tags[tag.CONFIGURATION]


@lru_cache(maxsize=2**15)
def _parse_versions(tag_values: tuple[str | None, ...]) -> dict[str, str]:
    tags = {name: text for name, text in zip(_SOURCE_TAGS, tag_values, strict=True) if text}
    record = MlflowRecord("", "", 0, tags, {}, {})
    values, locations = record.values, record.locations
    stage_versions = record.parse_tag(tag.STAGE_VERSIONS, {})
    versions = {get_dataset_component(values): tags.get(tag.DATA_CHECKSUM, "")}

    # Records that predate `tag.CHOICE_VERSIONS` have version 1 of every attack and defense.
    choice_versions = {key: "1" for key in METHOD_KEYS if key in values}
    for stage, stage_version in stage_versions.items():
        keys: tuple[str, ...] = ("attack", "defense", "encoder")
        if stage in _KEYS_BY_FINAL_STAGE:
            keys = _KEYS_BY_FINAL_STAGE[stage]
            versions[f"metrics={stage}"], *method_versions = str(stage_version).split(".")
            choice_versions.update(zip(keys, method_versions, strict=False))
        # Methods may share a stage's name, but not its version.
        methods = " ".join(str(values[key]) for key in keys if key in values)
        versions[f"stage={stage} {methods}"] = str(stage_version)
    for key, version in record.parse_tag(tag.CHOICE_VERSIONS, choice_versions).items():
        versions[f"{key}={locations.get(key, values[key])}"] = version

    for name, version in record.parse_tag(tag.INPUT_VERSIONS, {}).items():
        # Projects may use different values of a variable, or different versions of a package.
        scope = "" if get_file_path(name) else f" {compute_digest(locations)[:8]}"
        versions[f"input={name}{scope}"] = version
    return versions
