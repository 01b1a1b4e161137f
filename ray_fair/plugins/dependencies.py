"""Decide whether a stored result is still valid for the user code that it depends on."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ray_fair.core.errors import InputError
from ray_fair.core.results import Result
from ray_fair.core.stages import Stage, compute_digest, list_ancestors
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.inputs import compute_checksum
from ray_fair.plugins.source import MethodSource, read_source

_LOCATION_PREFIX = "location:"
_INCONSISTENT = "inconsistent"


def get_call(stage: Stage) -> MethodCall | None:
    """Return the user's method that `stage` itself executes, if any."""
    return next((value for value in stage.settings.values() if isinstance(value, MethodCall)), None)


def get_sources(stage: Stage) -> dict[str, MethodSource]:
    """Return the user code of `stage` and its ancestors, by model, attack, defense or decoder."""
    return {
        member.name.removeprefix("own_") if name == "call" else name: value.source
        for member in (*list_ancestors([stage]), stage)
        for name, value in member.settings.items()
        if isinstance(value, MethodCall)
    }


def get_code_versions(stage: Stage) -> dict[str, str]:
    """Return a digest, which contains no path, of each value of `get_sources(stage)`."""
    return {role: compute_digest(source) for role, source in get_sources(stage).items()}


def has_code_version(method: str, version: str) -> bool:
    """Return whether the code of `method` now has `version`, without importing it.

    Args:
        method: `/absolute/file.py:name` or `package.module:name`.
        version: A value of `get_code_versions`.
    """
    location, _, name = method.rpartition(":")
    # The project root from which the run imported modules is not recorded, so try each parent.
    for base in (None, *Path(location).parents):
        with suppress(InputError):
            if compute_digest(read_source(location, name, base)) == version:
                return True
    return False


def get_input_versions(result: Result) -> dict[str, str]:
    """Return the checksum of each file, environment variable and package that `result` read."""
    inputs = result.inputs or {}
    return {name: value for name, value in inputs.items() if not name.startswith(_LOCATION_PREFIX)}


def merge_inputs(
    stage: Stage, checksums: Mapping[str, str], upstream: Mapping[str, Result | None]
) -> dict[str, str]:
    """Return the value of `Result.inputs` for `stage`.

    Args:
        stage: The stage or run that was computed.
        checksums: The inputs that the stage's own code read.
        upstream: The stored results of its ancestors, by key.
    """
    inputs = dict(checksums)
    if inputs and (call := get_call(stage)):
        inputs[_get_location_name(call.source)] = ""
    for result in filter(None, (upstream[parent.key] for parent in stage.parents.values())):
        for name, checksum in (result.inputs or {}).items():
            if inputs.setdefault(name, checksum) != checksum:
                inputs[name] = _INCONSISTENT
    return inputs


def is_current(stage: Stage, result: Result) -> bool:
    """Return whether every input that the stored `result` of `stage` read is unchanged."""
    return find_changed_input(stage, result) is None


def find_changed_input(stage: Stage, result: Result) -> str | None:
    """Return the name of an input of `result` that differs for `stage` in this process, if any."""
    if result.inputs is None:
        return "an unrecorded input" if get_sources(stage) else None
    if not result.inputs:
        return None
    sources, checksums = get_sources(stage).values(), get_input_versions(result)
    environment: dict[str, str | None] = dict(os.environ)
    for source in sources:
        environment.update(source.environment)
    for name, checksum in checksums.items():
        if compute_checksum(name, environment) != checksum:
            return name
    if result.inputs.keys() - checksums.keys() <= set(map(_get_location_name, sources)):
        return None
    return "the project directory"


def _get_location_name(source: MethodSource) -> str:
    """Equal code in another directory has the same key, but its relative paths name other files."""
    return _LOCATION_PREFIX + compute_digest([source.checksum, source.search_directories])
