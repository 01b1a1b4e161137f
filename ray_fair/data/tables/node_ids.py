"""Node ids, which are compared as strings and never converted to floats."""

import re
from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np

from ray_fair.core.errors import InputError
from ray_fair.data.tables.normalization import MISSING_MARKERS, normalize_value, parse_decimal
from ray_fair.data.tables.table import InputTable, TableColumn

MIN_ROWS_FOR_ID_CHECKS = 10
"""In smaller tables, a column often resembles ids by chance."""

_MAX_EXACT_FLOAT_INTEGER = 2**53
_PRECHECK_ROW_COUNT = 64
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,\s'’]\d{3})+")
_NON_ID_VALUES = (*MISSING_MARKERS, "na", "total", "totals", "sum", "grand total")


class NodeIndex:
    """Maps node ids to row indices, by exact match or else by an unambiguous normalized match.

    Args:
        table: The node table.
        column: The id column of `table`, or None to use row numbers.

    Raises:
        InputError: An id is missing, duplicated or an inexact float.
    """

    def __init__(self, table: InputTable, column: TableColumn | None) -> None:
        self.column = column
        if column is None:
            self.ids = [str(row) for row in range(table.row_count)]
            self.description = (
                f"a row number of {table.path.name} (0 to {table.row_count - 1}). "
                "If a column contains the ids, set id to its name"
            )
        else:
            self.ids = _read_unique_ids(column)
            self.description = f"in column {column.name} of {table.path.name}"
        self._rows_by_id = dict(zip(self.ids, range(table.row_count), strict=True))

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, node_id: str) -> bool:
        return self._find_row(node_id) >= 0

    def find_rows(self, column: TableColumn) -> np.ndarray:
        """Return the node row of each cell of `column`, or -1, with shape [cells]."""
        values, codes = column.dictionary
        return np.array([self._find_row(value) for value in values], dtype=np.int64)[codes]

    def resolve_rows(self, column: TableColumn) -> np.ndarray:
        """Return the node row of each cell of `column`, or raise InputError for an unknown id."""
        rows = self.find_rows(column)
        if rows.min() < 0:
            values, codes = column.dictionary
            value = values[codes[rows.argmin()]]
            reason = _describe_inexact_id(value) or f"is not {self.description}."
            raise column.make_value_error(
                value, f"id {value[:80]!r} {reason}" if value else "an edge has an empty endpoint."
            )
        return rows

    def _find_row(self, node_id: str) -> int:
        row = self._rows_by_id.get(node_id)
        if row is None:
            row = self._rows_by_key.get(_normalize_id(node_id), -1)
            return -1 if row < 0 or _describe_inexact_id(node_id) else row
        return row

    @cached_property
    def _rows_by_key(self) -> dict[str, int]:
        keys = [_normalize_id(node_id) for node_id in self.ids]
        counts = Counter(keys)
        return {key: row for row, key in enumerate(keys) if counts[key] == 1}


def parse_unique_integers(column: TableColumn) -> list[int] | None:
    """Return the cells of `column` if they are distinct non-negative integers, else None."""
    if column.is_nested:
        return None
    for sample in (replace(column, cells=column.cells[:_PRECHECK_ROW_COUNT]), column):
        keys = {_normalize_id(value): None for value in sample.dictionary[0]}
        if len(keys) < len(sample.cells) or not all(re.fullmatch("[0-9]{1,99}", k) for k in keys):
            return None
    return [int(key) for key in keys]


def check_row_number_ids(table: InputTable, edges: np.ndarray) -> None:
    """Check that an edge list without an `id` key can only refer to row numbers from 0.

    Args:
        table: The node table.
        edges: The edges read as row numbers, with shape [edges, 2].

    Raises:
        InputError: The edges also match the values of a column, or row numbers from 1.
    """
    endpoints = np.flatnonzero(np.bincount(edges.ravel())).tolist()
    for column in table.columns:
        values = parse_unique_integers(column)
        if values and len(values) > 2 and _changes_edges(values, endpoints):
            raise InputError(
                f"{table.path}: the edges may refer to column {column.name} or to row numbers. "
                f"Add id: {column.name} to the dataset file, or id: false for row numbers."
            )
    is_mostly_connected = 2 * len(endpoints) > table.row_count >= MIN_ROWS_FOR_ID_CHECKS
    if endpoints[0] > 0 and is_mostly_connected:
        raise InputError(
            f"{table.path}: no edge refers to node 0, so the edges may number the rows from 1. "
            "If so, add a column with these numbers and set id to its name. Otherwise add "
            "id: false to the dataset file."
        )


def _changes_edges(ids: list[int], endpoints: list[int]) -> bool:
    """Return whether `ids` contains all `endpoints`, and maps any of them to another row."""
    return set(ids).issuperset(endpoints) and any(ids[row] != row for row in endpoints)


def _normalize_id(node_id: str) -> str:
    if _THOUSANDS.fullmatch(node_id):
        return re.sub(r"\D", "", node_id)
    return normalize_value(node_id)


def _describe_inexact_id(node_id: str) -> str | None:
    """Return why a float-formatted `node_id` is not an exact integer, or None."""
    value = None if node_id.lstrip("+-").isdigit() else parse_decimal(node_id)
    if value is None:
        return None
    if abs(value) >= _MAX_EXACT_FLOAT_INTEGER:
        return "is too long for a float and may have been rounded. Save ids as text or integers."
    return None if value == int(value) else "is not an integer."


def _read_unique_ids(column: TableColumn) -> list[str]:
    values, codes = column.dictionary
    non_digit_values = [value for value in values if not value.isdigit()]
    non_integer_count = sum(
        "." in normalize_value(value) or parse_decimal(value) is None for value in non_digit_values
    )
    is_numeric = 2 * non_integer_count < len(values)
    for value in non_digit_values:
        if not value or (is_numeric and value.lower() in _NON_ID_VALUES):
            message = f"column {column.name} has no id. Fill it in, or remove the row."
            raise column.make_value_error(value, message)
        if is_numeric and (reason := _describe_inexact_id(value)):
            raise column.make_value_error(value, f"id {value!r} {reason}")
    if is_numeric and non_digit_values:
        # 12 and 12.0 are one id, whereas 12 and 012 may be two.
        values = [
            value if value.isdigit() or parse_decimal(value) is None else normalize_value(value)
            for value in values
        ]
    if len(set(values)) < len(codes):
        first_rows: dict[str, int] = {}
        for row, code in enumerate(codes.tolist()):
            if (first_row := first_rows.setdefault(values[code], row)) != row:
                raise column.make_error(
                    row,
                    f"id {values[code]!r} is already used ({column.format_location(first_row)}). "
                    "Give each node one row.",
                )
    return values
