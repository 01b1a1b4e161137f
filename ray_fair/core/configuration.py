"""A configuration: flat keys checked against the catalogs and completed with defaults."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.registry import Method, Params, Protocol, Scalar
from ray_fair.core.stages import Stage


@dataclass(frozen=True)
class Choice:
    """A chosen method with the values of all its parameters."""

    name: str
    method: Any
    """The catalog's `Method`, or its subclass."""
    params: Any
    """An instance of `method.params`."""

    def get_worker_arguments(self, stats: DatasetStats) -> tuple[Any, Any]:
        """Return the name and parameters. A user's method is in no catalog, so its code is sent."""
        bind = self.method.bind
        return bind(self.params, stats) if bind else (self.name, self.params)


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """The input of a planner, which turns it and a seed into a training stage."""

    dataset: str
    data: Stage
    dataset_stats: DatasetStats
    protocol: Protocol
    split_seed: int | None
    choices: Mapping[str, Choice]
    """By key: `model`, `attack`, `setting` and `defense`, or `encoder` and `decoder`."""


def select_by_prefix(prefix: str, values: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return the items whose key starts with `prefix` and a dot, with both removed."""
    dotted_prefix = f"{prefix}."
    return {
        key.removeprefix(dotted_prefix): value
        for key, value in values.items()
        if key.startswith(dotted_prefix)
    }


def get_parameter_names(params: type[Params]) -> list[str]:
    """Return the field names of `params` as they are written in a space."""
    return [field.alias or name for name, field in params.model_fields.items()]


def validate_values(
    params: type[Params], values: Mapping[str, Any], prefix: str, owner: str
) -> Any:
    """Return an instance of `params` with `values`.

    Raises:
        InputError: With a line per invalid key. The line shows the key after `prefix`, and uses
            `owner` as the name of the object that has these parameters.
    """
    try:
        return params.model_validate(values)
    except ValidationError as error:
        problems = [_format_problem(problem, params, prefix, owner) for problem in error.errors()]
        raise InputError("\n".join(problems)) from None


def _format_problem(
    problem: Mapping[str, Any], params: type[Params], prefix: str, owner: str
) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return f"{owner}: {reason}"
    key = f"{prefix}{problem['loc'][0]}"
    if problem["type"] == "missing" and prefix.endswith("."):
        return f"Set {key}: {owner} has no default for it."
    if problem["type"] == "extra_forbidden":
        valid_keys = [prefix + name for name in get_parameter_names(params)]
        return f"{key} is not a parameter of {owner}. {suggest_name(key, valid_keys)}".strip()
    return f"{key}: {reprlib.repr(problem['input'])} is not valid. {reason}."


def resolve_choice(
    key: str,
    name: str,
    method: Method,
    values: Mapping[str, Scalar],
    dataset: str,
    stats: DatasetStats,
) -> Choice:
    """Resolve the parameters under `key`: from `values`, else dataset defaults, else defaults."""
    explicit_values = select_by_prefix(key, values)
    defaults = method.defaults(dataset, stats, explicit_values) if method.defaults else {}
    return Choice(
        name,
        method,
        validate_values(method.params, {**defaults, **explicit_values}, f"{key}.", name),
    )
