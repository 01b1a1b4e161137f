"""The types of catalog entries. Neither this module nor any catalog imports torch."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ray_fair.core.costs import DEFAULT_COST_MODEL, CostModel
from ray_fair.core.dataset_stats import DatasetStats

Protocol = Literal["strict", "paper"]
Scalar = str | int | float | bool | None

USER_METHOD_PATTERN = re.compile(r"(.+\.py|[\w.]+):([^\W\d]\w*)")
"""A user's method: `file.py:name` or `package.module:name`."""


def get_short_method_name(value: object) -> str:
    """Return NAME for a user's method `FILE.py:NAME`, and `str(value)` for any other value."""
    match = USER_METHOD_PATTERN.fullmatch(str(value))
    return match[2] if match else str(value)


class Params(BaseModel):
    """A method's parameters: flat scalars, each with a default and a one-line docstring.

    Spaces refer to a field by its alias, if it has one, as for the Python keyword `lambda`.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def get_unused_parameters(self) -> dict[str, str]:
        """Map each parameter that currently has no effect to the setting that would enable it."""
        return {}


def select_params[P: Params](params_type: type[P], params: Params) -> P:
    """Return the fields of `params` that `params_type` declares, for use in a stage's key."""
    return params_type(**params.model_dump(include=set(params_type.model_fields)))


@dataclass(frozen=True, kw_only=True)
class Method:
    """One value of a choice such as `model` or `attack`. A catalog may subclass it."""

    summary: str
    params: type[Params] = Params
    version: int = 1
    """Part of every key. Increment `version` whenever the method's numerical results change."""
    entry: str = ""
    """`module:name` of the implementation, imported only when it is needed."""
    is_reconstruction: bool = False
    """Whether the published paper and code are incomplete, so the implementation may differ."""
    defaults: Callable[[str, DatasetStats, Mapping[str, Scalar]], Mapping[str, Scalar]] | None = (
        None
    )
    """Computes defaults from the dataset's name and statistics, and the values that were set."""
    cost_model: CostModel = DEFAULT_COST_MODEL
    """The cost model from which `--dry-run` estimates time and memory."""
    bind: Callable[[Any, DatasetStats], tuple[Any, Params]] | None = None
    """Splits the parameters of a user's method into a `MethodCall` and those of the trainer."""

    def load_entry(self) -> Any:
        """Import and return the implementation that `entry` names."""
        return pkgutil.resolve_name(self.entry)


Catalog = Mapping[str, Method]
