"""Map spaces to MLflow experiments, so that space files with equal names do not share one."""

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain, count
from pathlib import Path
from typing import Self

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.paths import Paths, compute_file_sha256, get_absolute_path, get_database_uri
from ray_fair.spaces.includes import list_shipped_spaces
from ray_fair.spaces.space import get_space_name
from ray_fair.tracking.records import ExperimentInfo

ORIGIN_TAG = "ray_fair.space"
_JOB_DIRECTORY_PREFIX = "_ray_pkg_"
"""`ray job submit --working-dir` copies a project to a new directory after every edit."""


@dataclass(frozen=True, kw_only=True)
class SpaceOrigin:
    """The space that an experiment belongs to, as stored in the experiment's `ORIGIN_TAG`."""

    name: str
    path: str | None = None
    """The space file, or None for a shipped space and for single runs."""
    checksum: str | None = None
    host: str | None = None
    home: str | None = None
    """The home directory, if the experiment is in its default database."""

    @classmethod
    def create(cls, paths: Paths, name: str, path: Path | None) -> Self:
        if path is None or path in list_shipped_spaces().values():
            return cls(name=name)
        return cls(
            name=name,
            path=str(path),
            checksum=compute_file_sha256(path) if path.is_file() else None,
            host=socket.gethostname(),
            home=str(paths.home) if paths.tracking_uri == get_database_uri(paths.home) else None,
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def is_relocation_of(self, previous: SpaceOrigin) -> bool:
        """Return whether this is the file of `previous`, moved, or copied with its home."""
        if not self.path or not previous.path:
            return False
        if f"/{_JOB_DIRECTORY_PREFIX}" in previous.path:
            return self.checksum == previous.checksum
        if self.home and previous.home:
            if os.path.relpath(self.path, self.home) == os.path.relpath(
                previous.path, previous.home
            ):
                return True
        elif self.host != previous.host:
            return False
        return self.checksum == previous.checksum and not Path(previous.path).exists()


def get_origin(experiment: ExperimentInfo) -> SpaceOrigin | None:
    """Return the experiment's origin, or None if it predates that tag."""
    if ORIGIN_TAG not in experiment.tags:
        return None
    fields = json.loads(experiment.tags[ORIGIN_TAG])
    return SpaceOrigin(**{name: fields.get(name) for name in SpaceOrigin.__dataclass_fields__})


def find_experiment(
    experiments: Sequence[ExperimentInfo], origin: SpaceOrigin
) -> ExperimentInfo | None:
    """Return the experiment of `origin.path`, else of its former path, else one without origin."""
    candidates = [(e, get_origin(e)) for e in _filter_by_name(experiments, origin.name)]
    matches = chain(
        (e for e, other in candidates if other and other.path == origin.path),
        (e for e, other in candidates if other and origin.is_relocation_of(other)),
        (e for e, other in candidates if other is None),
    )
    return next(map(check_active, matches), None)


def choose_experiment_name(experiments: Sequence[ExperimentInfo], origin: SpaceOrigin) -> str:
    """Return an unused name: the space's, else with its directory's name, else numbered too."""
    qualifier = Path(origin.path).parent.name if origin.path else "shipped"
    if qualifier.startswith(_JOB_DIRECTORY_PREFIX):
        qualifier = "job"
    numbered_names = (f"{origin.name} ({qualifier} {number})" for number in count(2))
    names = chain([origin.name, f"{origin.name} ({qualifier})"], numbered_names)
    used_names = {experiment.name for experiment in experiments}
    return next(name for name in names if name not in used_names)


def resolve_experiment(
    experiments: Sequence[ExperimentInfo], paths: Paths, space: str
) -> ExperimentInfo:
    """Return the experiment that `space` names: a space file's path, or a space's name.

    Raises:
        InputError: If no experiment matches, several do, or the experiment is deleted.
    """
    name, path = get_space_name(space), get_absolute_path(space)
    candidates = _filter_by_name(experiments, name)
    if space not in list_shipped_spaces() and path.is_file():
        if experiment := find_experiment(experiments, SpaceOrigin.create(paths, name, path)):
            return experiment
        if candidates:
            raise InputError(
                f"No runs of {path} are recorded. Sweep it first, or name another space: "
                f"{_describe_spaces(candidates)}."
            )
    elif exact_matches := [e for e in candidates if (o := get_origin(e)) and o.path == str(path)]:
        # The space file was deleted, or is on another machine.
        candidates = exact_matches
    candidates = candidates or [e for e in experiments if e.name == name]
    if not candidates:
        raise create_not_recorded_error(name, experiments)
    max_priority = max(map(_get_candidate_priority, candidates))
    candidates = [e for e in candidates if _get_candidate_priority(e) == max_priority]
    if len(candidates) > 1:
        raise InputError(
            f"Several spaces are named {name}. Give one path: {_describe_spaces(candidates)}."
        )
    return check_active(candidates[0])


def check_active(experiment: ExperimentInfo) -> ExperimentInfo:
    """Return `experiment`, or raise `InputError` if it is deleted."""
    if experiment.is_deleted:
        raise InputError(
            f"The MLflow experiment {experiment.name} was deleted, which still blocks its name. "
            f"Restore it with `mlflow experiments restore -x {experiment.experiment_id}`, or "
            "remove it permanently with `mlflow gc`. Both need MLFLOW_TRACKING_URI."
        )
    return experiment


def create_not_recorded_error(name: str, experiments: Sequence[ExperimentInfo]) -> InputError:
    hint = suggest_name(
        name, [e.name for e in experiments if not e.is_deleted and e.name != "Default"]
    )
    return InputError(f"No runs of {name} are recorded. {hint or 'Run a sweep first.'}")


def _filter_by_name(experiments: Sequence[ExperimentInfo], name: str) -> list[ExperimentInfo]:
    return [e for e in experiments if (get_origin(e) or e).name == name]


def _get_candidate_priority(experiment: ExperimentInfo) -> tuple[bool, ...]:
    """Return a sort key that prefers active, shipped, existing, then working-directory spaces."""
    origin = get_origin(experiment)
    if not origin or not origin.path:
        return not experiment.is_deleted, True
    path, directory = Path(origin.path), Path.cwd()
    is_in_working_directory = path.is_relative_to(directory)
    return (
        not experiment.is_deleted,
        False,
        path.exists(),
        is_in_working_directory,
        path.parent == directory,
    )


def _describe_spaces(experiments: Sequence[ExperimentInfo]) -> str:
    return ", ".join(
        sorted((o.path if (o := get_origin(e)) else None) or e.name for e in experiments)
    )
