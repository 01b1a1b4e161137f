"""Parse the keys and values of a space. A value is a scalar, a list or a range."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from ray_fair.core.configuration import validate_values
from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.paths import get_absolute_path
from ray_fair.core.registry import Params, Scalar
from ray_fair.core.yaml_loader import parse_number
from ray_fair.data.sources import InMemorySource
from ray_fair.plugins.catalog import METHOD_INTERFACES, read_user_method
from ray_fair.spaces.keys import CATALOGS, MAX_SEED, check_key

MAX_SEED_COUNT = 100_000


class Range(Params):
    """An interval from which Optuna samples."""

    low: float
    high: float
    log: bool = False
    step: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range needs a positive low and no step")
        return self


Values = tuple[Scalar, ...] | Range


@dataclass(frozen=True)
class Key:
    """A parsed key, `name?@condition@...`.

    The key applies only to configurations that choose each of `conditions` as a dataset, method or
    protocol. `?` sets `is_optional`, which skips the key for methods that lack the parameter.
    """

    name: str
    conditions: frozenset[str] = frozenset()
    is_optional: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        name = f"{self.name}?" if self.is_optional else self.name
        return "@".join([name, *sorted(self.conditions)])


Layer = Mapping[Key, Values]
"""The keys of one source, such as a `space` section, a profile or the command line."""


def read_layer(section: Mapping[Any, Any], base_directory: Path | None = None) -> Layer:
    """Parse and validate `section`, resolving its paths against `base_directory`."""
    layer = {}
    for text, value in section.items():
        name, *conditions = (part.strip().casefold() for part in str(text).split("@"))
        key = Key(name.removesuffix("?"), frozenset(conditions), is_optional=name.endswith("?"))
        # These keys are checked later, when the parameters of users' methods are known.
        if key.name.partition(".")[0] not in METHOD_INTERFACES:
            check_key(key.name)
        if key in layer:
            raise InputError(f"{key} is given twice.")
        layer[key] = _read_values(key.name, value, base_directory)
    return layer


def merge_layers(layer: Layer, overrides: Layer) -> Layer:
    """Apply `overrides` to `layer`.

    A key without conditions also replaces its conditional forms. A name that is optional in either
    layer is optional in the result.
    """
    optional_names = {key.name for key in (*layer, *overrides) if key.is_optional}
    merged_layer = {key: values for key, values in layer.items() if Key(key.name) not in overrides}
    merged_layer |= overrides
    return {replace(k, is_optional=k.name in optional_names): v for k, v in merged_layer.items()}


def _read_values(name: str, raw_value: Any, base_directory: Path | None) -> Values:
    if isinstance(raw_value, Mapping):
        if not {"low", "high"} & set(raw_value):
            example = f"{name}.{next(iter(raw_value), 'NAME')}"
            raise InputError(f"{name}: keys are not nested. Write them with dots, as {example}.")
        if "." not in name:
            raise InputError(f"{name} takes a value or a list, not a range.")
        return validate_values(Range, raw_value, f"{name}: ", f"the range of {name}")
    values = raw_value if isinstance(raw_value, list | tuple) else [raw_value]
    if not values:
        raise InputError(f"{name} has an empty list of values.")
    return tuple(dict.fromkeys(_read_value(name, value, base_directory) for value in values))


def _read_value(name: str, raw_value: Any, base_directory: Path | None) -> Scalar:
    if name == "dataset" and any(
        "torch_geometric" in base_class.__module__ for base_class in type(raw_value).__mro__
    ):
        return InMemorySource.from_pyg_data(raw_value)
    value = raw_value.item() if isinstance(raw_value, np.generic) else raw_value
    value = str(value) if isinstance(value, Path) else value
    if not isinstance(value, Scalar):
        raise InputError(f"{name}: {reprlib.repr(value)} is not a number, a string or a path.")
    if name in CATALOGS:
        return _read_choice(name, "none" if value is None else str(value).strip(), base_directory)
    if name in ("protocol", "device") and isinstance(value, str):
        return value.casefold()
    if (
        name == "encoder.lm"
        and isinstance(value, str)
        and get_absolute_path(value, base_directory).is_dir()
    ):
        return str(get_absolute_path(value, base_directory))
    if name != "encoder.lm" and isinstance(value, str):
        value = parse_number(value)
    return normalize_number(value) if isinstance(value, float) else value


def normalize_number(number: float) -> int | float:
    """Convert an integral float such as `1e3` to an int, so that integer parameters accept it."""
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _read_choice(name: str, value: str, base_directory: Path | None) -> str:
    if value.casefold() in CATALOGS[name]:
        return value.casefold()
    if name in METHOD_INTERFACES and (":" in value or value.endswith(".py")):
        return read_user_method(name, value, base_directory)
    hint = suggest_name(value, CATALOGS[name])
    if name != "dataset":
        raise InputError(f"{name}: {value!r} is not known. {hint}")
    path = get_absolute_path(value, base_directory)
    if not path.is_file():
        raise InputError(
            f"dataset: {value!r} is not a dataset name, and {path} is not a file. {hint}"
        )
    return str(path)


def read_seeds(raw_value: Any) -> tuple[int, ...]:
    """Parse `3`, `1-10`, `1,2,7-9`, or a list of those, into sorted distinct seeds."""
    parts = raw_value if isinstance(raw_value, list) else str(raw_value).strip("[] ").split(",")
    seeds: dict[int, None] = {}
    for part in parts or [""]:
        text = str(part) if isinstance(part, int | str) else ""
        match = re.fullmatch(r"\s*(\d{1,10})\s*(?:[-–]\s*(\d{1,10})\s*)?", text)
        first_seed, last_seed = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first_seed <= last_seed <= MAX_SEED:
            raise InputError(
                f"seeds: {reprlib.repr(raw_value)} is not valid. Write 3, 1-10 or 1,2,7-9, "
                f"with seeds from 0 to {MAX_SEED}."
            )
        if len(seeds) + last_seed - first_seed >= MAX_SEED_COUNT:
            raise InputError(f"seeds: more than {MAX_SEED_COUNT:,}, which is the limit.")
        seeds |= dict.fromkeys(range(first_seed, last_seed + 1))
    return tuple(sorted(seeds))
