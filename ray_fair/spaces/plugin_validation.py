"""Checks of a space that need the parameters and names of its users' methods."""

from collections.abc import Collection, Iterable

from ray_fair.core.configuration import get_parameter_names
from ray_fair.core.errors import InputError
from ray_fair.core.registry import get_short_method_name
from ray_fair.plugins.catalog import METHOD_INTERFACES, UserMethodChoice
from ray_fair.spaces.keys import accepts_any_keyword, check_key
from ray_fair.spaces.values import Layer


def check_method_keys(layers: Collection[Layer]) -> None:
    """Raise `InputError` for a parameter that no built-in method or method in `layers` has."""
    plugins = [(k, v.method) for k, v in _list_methods(layers) if isinstance(v, UserMethodChoice)]
    plugin_keys = [
        f"{key}.{name}" for key, method in plugins for name in get_parameter_names(method.params)
    ]
    unchecked_choices = {key for key, method in plugins if accepts_any_keyword(method)}
    for layer in layers:
        for key in layer:
            if key.is_optional or key.name.partition(".")[0] not in unchecked_choices:
                check_key(key.name, plugin_keys)


def check_unique_names(grids: Collection[Layer]) -> None:
    """Require distinct class names, since tables and `@` conditions omit a method's file."""
    value_by_name: dict[tuple[str, str], str] = {}
    for key, value in _list_methods(grids):
        if (
            other_value := value_by_name.setdefault((key, get_short_method_name(value)), value)
        ) != value:
            raise InputError(
                f"{key}: {other_value} and {value} would both be labelled "
                f"{get_short_method_name(value)} in tables. Rename one of them."
            )
    for grid in grids:
        _check_unambiguous_conditions(grid)


def _check_unambiguous_conditions(grid: Layer) -> None:
    conditions = {condition for key in grid for condition in key.conditions}
    value_by_name: dict[tuple[str, str], str] = {}
    for key, value in _list_methods([grid]):
        name = get_short_method_name(value).casefold()
        if (
            name in conditions
            and (other_value := value_by_name.setdefault((key, name), value)) != value
        ):
            raise InputError(f"@{name} may mean {other_value} or {value}. Put them in two `grids`.")


def _list_methods(layers: Iterable[Layer]) -> list[tuple[str, str]]:
    """Return `(key, value)` for each value of the keys that accept a user's method."""
    return [
        (key.name, value)
        for layer in layers
        for key, values in layer.items()
        if key.name in METHOD_INTERFACES and isinstance(values, tuple)
        for value in values
        if isinstance(value, str)
    ]
