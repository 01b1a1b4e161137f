"""The in-memory form of MLflow's runs and experiments, and the names of their tags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from sys import intern
from typing import Any

from pydantic_core import from_json

from ray_fair.core.errors import InputError

FORMAT = "ray_fair.format"
KIND = "ray_fair.kind"
KEY = "ray_fair.key"
VALUES = "ray_fair.values"
DEFAULTS = "ray_fair.defaults"
"""The keys of `VALUES` that had their default value. Older records lack this tag."""
LOCATIONS = "ray_fair.locations"
"""By key, each user's method as `/directory/file.py:Name`. `VALUES` omits the directory."""
SLOT = "ray_fair.slot"
"""A digest of `VALUES` and `LOCATIONS`, independent of the versions of data and methods."""
CONFIGURATION = "ray_fair.configuration"
DATA_CHECKSUM = "ray_fair.data_checksum"
STAGE_VERSIONS = "ray_fair.method_versions"
CHOICE_VERSIONS = "ray_fair.choice_versions"
"""By key, the version of each chosen method and language model. Older records lack this tag."""
INPUT_VERSIONS = "ray_fair.input_versions"
"""By name, the checksum of each file, variable and package that a user's method read."""
REPLACED = "ray_fair.replaced"
"""On a run: another record has its key. On a configuration: all of its runs are outdated."""
COLLAPSED = "ray_fair.collapsed"
ERROR = "ray_fair.error"
NOTES = "ray_fair.notes"
GROUPS = "ray_fair.groups"
SPLIT = "ray_fair.split"
CONFIRMED = "ray_fair.confirmed"
"""On a configuration: when a command last planned it, in milliseconds since the epoch."""
CO2E = "ray_fair.co2e_grams"
MEMBERS = "ray_fair.members"
"""On a configuration: a digest of the runs from which its metrics were computed."""
ENVIRONMENT_PREFIX = "ray_fair.environment."
THREADS = f"{ENVIRONMENT_PREFIX}threads"
STAGE_PREFIX = "ray_fair.stage."
NAME = "mlflow.runName"
PARENT = "mlflow.parentRunId"

CURVE = "curve/"
COSTS = ("seconds", "own_co2e_grams")
FINISHED, FAILED = "FINISHED", "FAILED"
FORMAT_VERSION = 1
TAG_CHUNK_LENGTH = 5000
"""The longest tag value that every MLflow server stores without truncation."""

_RETAINED_TAGS = {KIND, KEY, SLOT, PARENT, VALUES, DEFAULTS, LOCATIONS, CONFIGURATION, REPLACED}
_RETAINED_TAGS |= {DATA_CHECKSUM, STAGE_VERSIONS, CHOICE_VERSIONS, INPUT_VERSIONS, THREADS}
_RETAINED_TAGS |= {COLLAPSED, ERROR, NOTES, GROUPS, SPLIT, CO2E}
_RETAINED_PARAMS = ("seed", "profile", "device")


@dataclass(frozen=True)
class ExperimentInfo:
    """An MLflow experiment, without its runs."""

    experiment_id: str
    name: str
    is_deleted: bool
    tags: dict[str, str]


@dataclass
class MlflowRecord:
    """An MLflow run that describes a run, a configuration or a stage."""

    run_id: str
    status: str
    start_time: int
    """In milliseconds since the epoch."""
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    """Without curves and NaN values."""

    def compact_fields(self) -> None:
        """Drop the tags and parameters of a run that a sweep never reads, and intern the rest."""
        if self.tags[KIND] == "run":
            self.tags = _intern_items(self.tags, _RETAINED_TAGS)
            self.params = _intern_items(self.params, _RETAINED_PARAMS)
            self.metrics = {intern(name): value for name, value in self.metrics.items()}

    def parse_tag(self, name: str, default: Any = None) -> Any:
        """Decode the JSON tag `name`, or return `default` if it is absent."""
        if (text := self.tags.get(name)) is None:
            return default
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # MLflow truncated long tags of records that were written without chunks.
            return from_json(text, allow_partial=True)

    @property
    def values(self) -> dict[str, Any]:
        """The configuration with its types, which MLflow's parameters do not preserve."""
        return dict(self.parse_tag(VALUES))

    @property
    def locations(self) -> dict[str, str]:
        return dict(self.parse_tag(LOCATIONS, {}))

    @property
    def is_ended_run(self) -> bool:
        return self.tags[KIND] == "run" and self.status in (FINISHED, FAILED)

    @property
    def is_replaced(self) -> bool:
        return self.tags.get(REPLACED) == "true"

    @property
    def scores(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if name not in COSTS}


def split_long_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Split values into `NAME`, `NAME.2` and so on. A chunk below the full length is the last."""
    chunks = {}
    for name, value in tags.items():
        for index, start in enumerate(range(0, len(value) + 1, TAG_CHUNK_LENGTH), 1):
            chunk_name = name if index == 1 else f"{name}.{index}"
            chunks[chunk_name] = value[start : start + TAG_CHUNK_LENGTH]
    return chunks


def decode_record(record: MlflowRecord) -> MlflowRecord:
    """Check the format of a record as read from MLflow, and join its chunked tags in place.

    Raises:
        InputError: If a newer version of ray_fair wrote `record`.
    """
    tags = record.tags
    check_format(tags.get(FORMAT, FORMAT_VERSION), f"The MLflow run {record.run_id}")
    for name in [name for name, value in tags.items() if len(value) == TAG_CHUNK_LENGTH]:
        # `name` is absent if it was a later chunk of a tag that is already joined.
        if name in tags and not name.rpartition(".")[2].isdigit():
            chunks = [tags[name]]
            while len(chunks[-1]) == TAG_CHUNK_LENGTH:
                chunks.append(tags.pop(f"{name}.{len(chunks) + 1}", ""))
            tags[name] = "".join(chunks)
    return record


def check_format(stored_format: object, origin: str, max_format: int = FORMAT_VERSION) -> None:
    """Raise `InputError`, naming `origin`, unless `stored_format` is from 1 to `max_format`."""
    if str(stored_format) not in map(str, range(1, max_format + 1)):
        raise InputError(
            f"{origin} has format {stored_format}, and this version of ray_fair reads formats up "
            f"to {max_format}. A newer version wrote it: upgrade ray_fair."
        )


def _intern_items(items: Mapping[str, str], names: set[str] | tuple[str, ...]) -> dict[str, str]:
    return {name: intern(items[name]) for name in names if name in items}
