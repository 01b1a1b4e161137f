"""The serializable description of a user's method, which a stage's settings contain."""

from typing import Any

from pydantic import ConfigDict, Field

from ray_fair.core.registry import Params
from ray_fair.plugins.source import MethodSource


class MethodCall(Params):
    """A user's class or function with its keyword arguments."""

    model_config = ConfigDict(serialize_by_alias=True)

    source: MethodSource
    keywords: dict[str, Any]
    supplied_arguments: tuple[str, ...] = Field(serialization_alias="wants")
    """The names of the arguments that ray_fair passes, such as `task`. The alias is hashed."""
