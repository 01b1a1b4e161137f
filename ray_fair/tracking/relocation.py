"""Update the paths in an experiment's records after a project or a file was moved."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ray_fair.core.paths import get_file_path
from ray_fair.spaces.plan import compute_slot
from ray_fair.tracking import records as tag
from ray_fair.tracking.experiment import Experiment
from ray_fair.tracking.records import MlflowRecord
from ray_fair.tracking.versions import get_versions


def relocate_project(experiment: Experiment, old_directory: Path, new_directory: Path) -> None:
    """Rebase each recorded path onto `new_directory`, if a file exists there."""

    def rebase_path(value: str) -> str:
        new_value = os.path.normpath(new_directory / os.path.relpath(value, old_directory))
        return new_value if _file_exists(new_value) else value

    _update_paths(experiment, rebase_path)


def relocate_files(experiment: Experiment, components: Mapping[str, str]) -> None:
    """Point records of a file that no longer exists at a file with the same name and version.

    Args:
        experiment: The experiment whose records are updated.
        components: The versions of components that a command planned, as from `get_versions`.
    """
    new_values = {
        (key, Path(value).name, version): value
        for key, value, version in _list_file_components(components.items())
    }
    if not new_values:
        return
    recorded_versions = {item for run in experiment.runs for item in get_versions(run).items()}
    moves = {
        value: new_value
        for key, value, version in _list_file_components(recorded_versions)
        if (new_value := new_values.get((key, Path(value).name, version)))
        and not _file_exists(value)
    }
    if moves:
        _update_paths(experiment, lambda value: moves.get(value, value))


def _list_file_components(versions: Iterable[tuple[str, str]]) -> Iterable[tuple[str, str, str]]:
    for component, version in versions:
        key, _, value = component.partition("=")
        if key != "input" and get_file_path(value):
            yield key, value, version


def _file_exists(value: str) -> bool:
    path = get_file_path(value)
    return path is not None and path.exists()


def _update_paths(experiment: Experiment, map_path: Callable[[str], str]) -> None:
    parents: dict[str, MlflowRecord] = {
        record.run_id: record for record in experiment.configurations
    }
    for run in experiment.runs:
        values, locations = (
            {
                key: map_path(value) if get_file_path(value) else value
                for key, value in items.items()
            }
            for items in (run.values, run.locations)
        )
        if (values, locations) != (run.values, run.locations):
            slot_tag = {tag.SLOT: compute_slot(values, locations)}
            if parent := parents.get(run.tags[tag.PARENT]):
                experiment.set_tags(parent, slot_tag)
            path_tags = {tag.VALUES: json.dumps(values), tag.LOCATIONS: json.dumps(locations)}
            experiment.set_tags(run, slot_tag | path_tags)
