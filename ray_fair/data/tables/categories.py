"""Categorical columns: labels, sensitive groups, splits and one-hot features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.data.dataset import TEST, TRAIN, UNKNOWN, VAL
from ray_fair.data.tables.limits import MAX_CLASSES
from ray_fair.data.tables.normalization import (
    AMBIGUOUS_MARKERS,
    BOOLEANS,
    MISSING_MARKERS,
    normalize_value,
    parse_decimal,
)
from ray_fair.data.tables.schema import DatasetSchema
from ray_fair.data.tables.table import TableColumn

_MIN_FREQUENT_COUNT = 5
_UNKNOWN_MARKERS = {*MISSING_MARKERS, "unknown", "unlabelled", "unlabeled"}
_DASHES = {"-", "--", "–", "—"}
_BINARY_VALUES = {*BOOLEANS, "m", "male", "female", "man", "woman"}
"""Values of columns in which NA cannot be a category name."""
_SPLIT_CODES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys((*_UNKNOWN_MARKERS, *AMBIGUOUS_MARKERS, "unused", "-1"), UNKNOWN),
}


@dataclass(frozen=True)
class CategoricalColumn:
    """A column whose equivalent spellings are merged under one normalized key."""

    column: TableColumn
    keys: list[str]
    """The key of each of the column's distinct strings."""
    spellings: dict[str, str]
    """The most frequent spelling by key: numbers in ascending order, then sorted strings."""

    @classmethod
    def from_column(cls, column: TableColumn, max_value_count: int, hint: str) -> Self:
        """Merge the spellings in `column`.

        Raises:
            InputError: `column` has over `max_value_count` values. The message ends with `hint`.
        """
        values, codes = column.dictionary
        if len(values) > max_value_count:
            raise column.make_value_error(
                values[max_value_count],
                f"column {column.name} has {len(values):,} distinct values, and the limit is "
                f"{max_value_count:,}. {hint}",
            )
        keys = [normalize_value(value) for value in values]
        indices_by_frequency = np.argsort(np.bincount(codes), kind="stable")
        spellings = {keys[index]: values[index] for index in indices_by_frequency}
        order = sorted(
            spellings, key=lambda key: (parse_decimal(key) is None, parse_decimal(key) or 0, key)
        )
        return cls(column, keys, {key: spellings[key] for key in order})

    def encode_rows(self, order: Sequence[str]) -> np.ndarray:
        """Return each row's index in the keys `order`, or UNKNOWN, with shape [rows]."""
        indices = {key: index for index, key in enumerate(order)}
        codes = np.array([indices.get(key, UNKNOWN) for key in self.keys], dtype=np.int64)
        return codes[self.column.dictionary[1]]

    def get_names(self, order: Sequence[str]) -> tuple[str, ...]:
        """Return the display name of each key in `order`."""
        return tuple(
            " ".join(self.spellings[key].split()) if parse_decimal(key) is None else key
            for key in order
        )

    def make_error(self, key: str, message: str) -> InputError:
        value = self.spellings[key]
        return self.column.make_value_error(
            value, f"{value!r} in column {self.column.name} {message}"
        )


@dataclass(frozen=True)
class _CategorySettings:
    """The dataset file's settings for a label or sensitive column, with their key names."""

    categories_key: str
    categories: list[str]
    """The normalized values under `classes` or `groups`."""
    missing_key: str
    missing_values: list[str] | None
    positive: str | None = None


def read_labels(column: TableColumn, schema: DatasetSchema) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each node's class, with shape [nodes], and the class names. Class 1 is favourable.

    Raises:
        InputError: A value or the favourable class is ambiguous, or contradicts `schema`.
    """
    categorical = CategoricalColumn.from_column(
        column, MAX_CLASSES, "A label must be a class, not a continuous value."
    )
    positive = None if schema.positive is None else normalize_value(schema.positive)
    settings = _CategorySettings(
        "classes", _normalize_values(schema.classes), "unlabelled", schema.unlabelled, positive
    )
    order = _select_categories(categorical, settings)
    if positive is not None:
        if positive not in order and positive in BOOLEANS:
            positive = str(BOOLEANS[positive])
        matches = [key for key in order if positive in (key, str(BOOLEANS.get(key, key)))]
        if not matches:
            hint = suggest_name(positive, categorical.get_names(order))
            raise column.make_error(
                0, f"column {column.name} does not contain positive: {schema.positive}. {hint}"
            )
        order.remove(matches[0])
        order.insert(1, matches[0])
    elif len(order) == 2 and not (
        all(parse_decimal(key) is not None for key in order)
        or [*map(BOOLEANS.get, order)] == [0, 1]
    ):
        first, second = categorical.get_names(order)
        raise column.make_error(
            0,
            f"the labels in column {column.name} are strings. Set the favourable class in the "
            f"dataset file: positive: {first} or positive: {second}.",
        )
    return categorical.encode_rows(order), categorical.get_names(order)


def read_groups(column: TableColumn, schema: DatasetSchema) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each node's sensitive group, with shape [nodes], and the group names.

    Raises:
        InputError: A value is ambiguous or contradicts `schema`.
    """
    categorical = CategoricalColumn.from_column(column, MAX_CLASSES, "Bin its values into groups.")
    groups = _normalize_values(schema.groups)
    settings = _CategorySettings("groups", groups, "ungrouped", schema.ungrouped)
    selected = _select_categories(categorical, settings)
    order = groups or selected
    return categorical.encode_rows(order), categorical.get_names(order)


def read_split(column: TableColumn) -> np.ndarray:
    """Return TRAIN, VAL, TEST or UNKNOWN for each node, with shape [nodes].

    Raises:
        InputError: A value is not a split name, or one of the three splits is empty.
    """
    categorical = CategoricalColumn.from_column(column, MAX_CLASSES, "Use train, val or test.")
    for key in categorical.spellings:
        if key not in _SPLIT_CODES:
            raise categorical.make_error(
                key, "is not a split name. Use train, val, test or an empty cell."
            )
    codes = np.array([_SPLIT_CODES[key] for key in categorical.keys], dtype=np.int64)
    split = codes[column.dictionary[1]]
    for name in ("train", "val", "test"):
        if _SPLIT_CODES[name] not in split:
            raise column.make_error(
                0,
                f"column {column.name} marks no node as {name}. Mark some, or list the column "
                "under drop to use random splits.",
            )
    return split


def _normalize_values(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(map(normalize_value, values or ())))


def _select_categories(categorical: CategoricalColumn, settings: _CategorySettings) -> list[str]:
    """Return the keys that are classes or groups rather than missing values."""
    column = categorical.column
    missing_keys = {"", *_normalize_values(settings.missing_values)}
    if settings.missing_values != []:
        candidates = [key for key in categorical.spellings if key not in missing_keys]
        markers, ambiguous = _classify_markers(candidates, settings.positive)
        if ambiguous and not settings.categories:
            raise _make_ambiguity_error(categorical, ambiguous[0], settings)
        missing_keys |= {*markers, *ambiguous} - set(settings.categories)
    selected = [key for key in categorical.spellings if key not in missing_keys]
    if len(selected) < 2:
        description = (
            f"only {categorical.spellings[selected[0]]!r}" if selected else "no known value"
        )
        message = f"column {column.name} contains {description}. It needs at least two values."
        if len({*categorical.spellings} - {""}) > 1:
            message += f" If a value was read as missing, add {settings.missing_key}: []."
        raise column.make_error(0, message)
    if settings.categories:
        _check_declared_categories(categorical, selected, settings)
    else:
        _check_singleton_category(categorical, selected, settings)
    return selected


def _classify_markers(keys: list[str], positive: str | None) -> tuple[list[str], list[str]]:
    """Return the `keys` that mean a missing value, and those that may also be a category."""
    numbers = {key: value for key in keys if (value := parse_decimal(key)) is not None}
    negatives = [key for key, value in numbers.items() if value < 0]
    excluded = {*numbers, *_UNKNOWN_MARKERS, *AMBIGUOUS_MARKERS} - {positive}
    categories = [key for key in keys if key not in excluded]
    strings = {key for key in categories if key not in numbers}

    def is_ambiguous(key: str) -> bool:
        if key in _DASHES:
            return any(set(string) == {"+"} for string in strings)
        if key == "na":
            is_binary_label = positive is not None and len(strings) == 2
            return not (strings <= _BINARY_VALUES or is_binary_label)
        if key == "none":
            return bool(strings)
        # -1 as the only number among strings is a missing-value code.
        return key in negatives and not (list(numbers) == ["-1"] and strings)

    # -1 and 1 are two classes, and a run such as -2, -1 is part of a scale.
    is_signed_binary = list(numbers) == ["-1", "1"] and not strings
    is_scale = len(negatives) > 1 and negatives == [str(n) for n in range(-len(negatives), 0)]
    possible_markers = {*_UNKNOWN_MARKERS, *AMBIGUOUS_MARKERS}
    if not (is_signed_binary or is_scale):
        possible_markers.update(negatives)
    markers = [key for key in keys if key in possible_markers and key != positive]
    ambiguous = [key for key in markers if is_ambiguous(key)]
    return [key for key in markers if key not in ambiguous], ambiguous


def _make_ambiguity_error(
    categorical: CategoricalColumn, key: str, settings: _CategorySettings
) -> InputError:
    value, missing_key = categorical.spellings[key], settings.missing_key
    if key in _DASHES:
        value = f'"{value}"'
    missing_values = ", ".join([*(settings.missing_values or ()), value])
    alternative = f"list all {settings.categories_key} under {settings.categories_key}"
    if not settings.missing_values:
        alternative = f"add {missing_key}: [] or {alternative}"
    return categorical.make_error(
        key,
        f"may be a category or a missing value. If it is missing, add {missing_key}: "
        f"[{missing_values}] to the dataset file. Otherwise {alternative}.",
    )


def _check_declared_categories(
    categorical: CategoricalColumn, selected: list[str], settings: _CategorySettings
) -> None:
    column, categories_key = categorical.column, settings.categories_key
    for key in selected:
        if key not in settings.categories:
            raise categorical.make_error(
                key,
                f"is not under {categories_key}. List it there or under {settings.missing_key}.",
            )
    for key in settings.categories:
        if key not in selected:
            raise column.make_error(
                0, f"column {column.name} does not contain {key!r}, which {categories_key} lists."
            )


def _check_singleton_category(
    categorical: CategoricalColumn, selected: list[str], settings: _CategorySettings
) -> None:
    """Reject a third value that occurs once in a binary column, which is usually a typo."""
    codes = categorical.encode_rows(selected)
    counts = np.bincount(codes[codes != UNKNOWN])
    if len(selected) == 3 and counts.min() == 1 and np.median(counts) >= _MIN_FREQUENT_COUNT:
        raise categorical.make_error(
            selected[int(counts.argmin())],
            f"would be a third value that only one node has. Correct it, list it under "
            f"{settings.missing_key}, or list all three under {settings.categories_key}.",
        )
