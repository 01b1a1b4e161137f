"""Expand a grid into cells: sub-grids in which each choice of dataset or method has one value."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import get_args

from ray_fair.core.configuration import get_parameter_names
from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.registry import Protocol
from ray_fair.spaces.keys import (
    CATALOGS,
    Point,
    Settings,
    accepts_parameter,
    find_unused_keys,
    get_method,
    get_planner,
    get_settings,
    get_short_name,
    has_default_value,
    has_parameter,
    validate_params,
)
from ray_fair.spaces.values import Key, Layer, Range, Values, normalize_number

Cell = Mapping[str, Values]

MAX_RUN_COUNT = 200_000
_CHOICE_ORDER = ["dataset", "protocol", *(key for key in CATALOGS if key != "dataset")]


def expand_grids(grids: Sequence[Layer], required_keys: Iterable[Key] = ()) -> list[Cell]:
    """Return the cells of `grids`.

    Raises:
        InputError: If a key or value is invalid for its method, one of `required_keys` applies to
            no cell, or a parameter with a non-default value has no effect in any cell.
    """
    cells: list[Cell] = []
    applied_keys: set[Key] = set()
    effective_keys: set[Key] = set()
    fix_by_unused_key: dict[Key, str] = {}
    for grid in grids:
        for choices in _iterate_choices(grid, {}):
            keys = _select_keys(grid, choices)
            _check_choice_order(grid, keys, choices)
            cell = {name: grid[key] for name, key in keys.items()}
            cell |= {name: (value,) for name, value in choices.items()}
            for point in iterate_probe_points(cell):
                _check_point(point)
                unused_keys = find_unused_keys(point)
                for name, key in keys.items():
                    if name not in unused_keys:
                        effective_keys.add(key)
                    elif not key.is_optional and not has_default_value(name, point):
                        fix_by_unused_key[key] = unused_keys[name]
            applied_keys.update(keys.values())
            cells.append(cell)
    for key in required_keys:
        if key not in applied_keys:
            raise InputError(f"{key} applies to no configuration of this space.")
    for key, fix in fix_by_unused_key.items():
        if key not in effective_keys:
            raise InputError(f"{key} has no effect here. Remove it, or set {fix}.")
    return cells


def iterate_points(cell: Cell) -> Iterator[Point]:
    """Yield the Cartesian product of the lists in `cell`. Ranges are omitted."""
    value_lists = {key: values for key, values in cell.items() if isinstance(values, tuple)}
    return (
        dict(zip(value_lists, values, strict=True))
        for values in itertools.product(*value_lists.values())
    )


def get_cell_size(cell: Cell) -> int:
    """Return the size of the Cartesian product of the lists in `cell`."""
    return math.prod(len(values) for values in cell.values() if isinstance(values, tuple))


def split_cell(cell: Cell, is_free: Callable[[str], bool]) -> Iterator[Cell]:
    """Yield cells in which only ranges and the keys that satisfy `is_free` have several values."""
    for point in iterate_points({key: values for key, values in cell.items() if not is_free(key)}):
        yield {**cell, **{key: (value,) for key, value in point.items()}}


def iterate_probe_points(cell: Cell) -> Iterator[Point]:
    """Yield the fewest points that cover each listed value and both bounds of each range."""
    value_lists = {
        key: (normalize_number(values.low), normalize_number(values.high))
        if isinstance(values, Range)
        else values
        for key, values in cell.items()
    }
    for index in range(max(map(len, value_lists.values()))):
        yield {key: values[min(index, len(values) - 1)] for key, values in value_lists.items()}


def check_run_count(run_count: int) -> None:
    """Raise `InputError` if `run_count` exceeds `MAX_RUN_COUNT`."""
    if run_count > MAX_RUN_COUNT:
        raise InputError(
            f"This space has {run_count:,} runs; the limit is {MAX_RUN_COUNT:,}. Split it."
        )


def check_conditions(layers: Sequence[Layer]) -> None:
    """Require each `@` condition to be a built-in choice, a protocol, or a choice in `layers`."""
    entries = [entry for layer in layers for entry in layer.items()]
    names = {name for catalog in CATALOGS.values() for name in catalog} | {*get_args(Protocol)}
    for key, values in entries:
        if key.name in CATALOGS and isinstance(values, tuple):
            names |= {get_short_name(key.name, value).casefold() for value in values}
    for key, _ in entries:
        for condition in key.conditions - names:
            raise InputError(
                f"{key}: {condition} is not a dataset, method or protocol. "
                f"{suggest_name(condition, names)}"
            )


def _iterate_choices(grid: Layer, choices: Point, start_index: int = 0) -> Iterator[Point]:
    """Yield each completion of `choices` with the keys of `_CHOICE_ORDER` from `start_index` on."""
    keys = _select_keys(grid, choices)
    for index, name in enumerate(_CHOICE_ORDER[start_index:], start_index):
        if name in keys or name == "protocol":
            values = grid[keys[name]] if name in keys else (Settings().protocol,)
            assert isinstance(values, tuple)
            for value in values:
                yield from _iterate_choices(grid, {**choices, name: value}, index + 1)
            return
    if "dataset" not in choices:
        raise InputError("Set dataset. `ray-fair list datasets` shows its values.")
    yield {**get_planner(choices).DEFAULT_CHOICES, **choices}


def _select_keys(grid: Layer, choices: Point) -> dict[str, Key]:
    """Return for each name the key with the most conditions, of those that `choices` satisfy."""
    chosen_names = _get_chosen_names(grid, choices)
    keys: dict[str, Key] = {}
    for key in sorted(grid, key=lambda key: -len(key.conditions)):
        if not key.conditions <= chosen_names or _is_skipped(key, grid, choices):
            continue
        selected_key = keys.setdefault(key.name, key)
        if selected_key != key and len(selected_key.conditions) == len(key.conditions):
            raise InputError(
                f"Both {selected_key} and {key} apply. Add a key with both conditions."
            )
    return keys


def _get_chosen_names(grid: Layer, choices: Point) -> set[str]:
    """Return the `@` conditions that `choices` satisfy."""
    names = {get_short_name(name, value).casefold() for name, value in choices.items()}
    # In `attack: [none, nifa]`, `@none` refers to the attack and not to the default defense.
    keys_listing_none = {
        key.name
        for key, values in grid.items()
        if key.name in CATALOGS and isinstance(values, tuple) and "none" in values
    }
    if keys_listing_none and all(choices.get(name, "none") != "none" for name in keys_listing_none):
        names.discard("none")
    return names


def _check_choice_order(grid: Layer, keys: Mapping[str, Key], choices: Point) -> None:
    """Reject a key such as `dataset@gcn`, whose condition is known only after its own value."""
    for name in _CHOICE_ORDER:
        values = grid[keys[name]] if name in keys else None
        if isinstance(values, tuple) and choices.get(name) not in values:
            raise InputError(
                f"{keys[name]}: {name} can depend only on the keys before it in "
                f"{', '.join(_CHOICE_ORDER)}. Use the section grids for this combination."
            )


def _is_skipped(key: Key, grid: Layer, choices: Point) -> bool:
    """Return whether `key` is a parameter that the chosen method lacks and may ignore."""
    choice_key, dot, _ = key.name.partition(".")
    if not dot or has_parameter(key.name, choices):
        return False
    # In `attack: [none, nifa]`, the keys `attack.*` are meant for the other values.
    return key.is_optional or (
        choices.get(choice_key) == "none"
        and any(other.name == choice_key and values != ("none",) for other, values in grid.items())
    )


def _check_point(point: Point) -> None:
    choice_keys = ["dataset", *(key for key in get_planner(point).CATALOGS if key in point)]
    for key in point:
        choice_key = key.partition(".")[0]
        if choice_key not in choice_keys and key not in Settings.model_fields:
            raise InputError(
                f"{key} does not apply to a configuration with {', '.join(choice_keys)}."
            )
        if choice_key != key and not accepts_parameter(key, point):
            names = get_parameter_names(get_method(choice_key, point).params)
            if names:
                hint = f"Its parameters are {', '.join(names)}."
            else:
                hint = f"{choice_key}={point[choice_key]} takes no parameters."
            raise InputError(
                f"{key} is not a parameter of {point[choice_key]}. {hint} "
                f"To set it only for the methods that have it, write the key as {key}?."
            )
    get_settings(point)
    for key in choice_keys:
        validate_params(key, point)
