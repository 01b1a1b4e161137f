"""Parses feature columns as numbers, in any common locale's format."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_fair.core.errors import InputError
from ray_fair.data.tables.normalization import AMBIGUOUS_MARKERS, BOOLEANS, MISSING_MARKERS
from ray_fair.data.tables.table import TableColumn, contains_bytes

_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
"""By decimal mark."""
_NUMBER_PATTERNS = {
    ".": r"^[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[-+]?\d+)?$",
    ",": r"^[-+]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)(e[-+]?\d+)?$",
}
_SPACED_THOUSANDS = r"^[-+]?[1-9]\d{0,2}([\pZ'’]\d{3})+([.,]\d*)?$"
_MARK_SAMPLE_ROW_COUNT = 1_000
_PRECHECK_ROW_COUNT = 32


class NumberParser:
    """Parses the numeric columns of one table, and infers their decimal mark from all of them.

    Args:
        columns: The table's numeric columns.
        separator: The table's field separator, if it is delimited text.
        decimal_mark: The dataset file's `decimal`.
    """

    def __init__(
        self, columns: Sequence[TableColumn], separator: str | None, decimal_mark: str | None
    ) -> None:
        self._columns, self._separator, self._decimal_mark = columns, separator, decimal_mark

    def parse_column(self, column: TableColumn) -> np.ndarray:
        """Return float64 values of shape [rows], with NaN for missing ones.

        Raises:
            InputError: A cell is not a number, or its decimal mark is ambiguous.
        """
        dtype = column.cells.type
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype):
            return _cast_to_float(column.cells)
        values = _parse_unformatted_numbers(column.cells) if pa.types.is_string(dtype) else None
        if values is None:
            values = _parse_unformatted_numbers(pa.chunked_array([column.to_strings()]))
        return self._parse_formatted_numbers(column) if values is None else values

    def _parse_formatted_numbers(self, column: TableColumn) -> np.ndarray:
        strings = _strip_formatting(column)
        marks = _find_consistent_marks(strings)
        if not marks:
            raise _make_number_error(column, strings)
        mark = marks[0] if len(marks) == 1 else self._resolve_decimal_mark(column, strings)
        strings = pc.replace_substring(strings, _THOUSANDS_SEPARATORS[mark], "")
        values = _cast_to_float(pc.replace_substring(strings, mark, "."))
        is_percentage = pc.ends_with(column.to_strings(), "%")
        if pc.any(is_percentage).as_py():
            return np.where(is_percentage.to_numpy(zero_copy_only=False), values / 100, values)
        return values

    def _resolve_decimal_mark(self, column: TableColumn, strings: pa.Array) -> str:
        """Return the decimal mark of a column that is valid with either mark."""
        row = pc.index(pc.match_substring_regex(strings, "[.,]"), True).as_py()
        if row < 0:
            return "."
        if self._decimal_mark:
            return self._decimal_mark
        if len(self._unambiguous_marks) == 1:
            return self._unambiguous_marks[0]
        value = strings[row].as_py()
        if "." in value and self._separator != ";" and not self._unambiguous_marks:
            return "."
        raise column.make_error(
            row,
            f"{value!r} in column {column.name} may have a decimal mark or a thousands separator. "
            'Add decimal: "." or decimal: "," to the dataset file.',
        )

    @cached_property
    def _unambiguous_marks(self) -> list[str]:
        """The decimal marks of the columns that are valid with only one mark."""
        unambiguous: set[str] = set()
        for column in self._columns:
            sample = replace(column, cells=column.cells[:_MARK_SAMPLE_ROW_COUNT])
            marks = _find_consistent_marks(_strip_formatting(sample))
            if len(marks) == 1:
                unambiguous.update(marks)
        return sorted(unambiguous)


def _make_number_error(column: TableColumn, strings: pa.Array) -> InputError:
    masks = [pc.match_substring_regex(strings, pattern) for pattern in _NUMBER_PATTERNS.values()]
    row = pc.index(pc.or_(*masks), False).as_py()
    message = (
        "is not a number. Correct it, or list the column under drop or categorical, "
        "or set it as id, split or text."
    )
    if row < 0:
        row = max(pc.index(mask, False).as_py() for mask in masks)
        message = "has another decimal mark than the rows above it. Use one throughout."
    value = column.to_strings()[row].as_py()[:80]
    return column.make_error(row, f"{value!r} in column {column.name} {message}")


def _cast_to_float(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _match_all_cells(strings: pa.Array | pa.ChunkedArray, pattern: str) -> bool:
    return all(
        pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py()
        for cells in (strings[:_PRECHECK_ROW_COUNT], strings)
    )


def _find_consistent_marks(strings: pa.Array) -> list[str]:
    return [
        mark for mark, pattern in _NUMBER_PATTERNS.items() if _match_all_cells(strings, pattern)
    ]


def _parse_unformatted_numbers(cells: pa.ChunkedArray) -> np.ndarray | None:
    """Parse float literals. Return None for other text, or if every "." may separate thousands."""
    try:
        _cast_to_float(cells[:_PRECHECK_ROW_COUNT])  # A failing cast of the whole column is slow.
        if contains_bytes(cells, b".") and _match_all_cells(cells, _NUMBER_PATTERNS[","]):
            return None
        return _cast_to_float(cells)
    except pa.ArrowInvalid:
        return None


def _strip_formatting(column: TableColumn) -> pa.Array:
    """Remove units and spaces; map booleans to 0 and 1, and missing-value markers to null."""
    strings = pc.utf8_lower(column.to_strings())
    if _match_all_cells(strings, r"^[-+]?\d[\d.,e+-]*$"):
        return strings
    is_missing = pc.is_in(strings, pa.array(MISSING_MARKERS + AMBIGUOUS_MARKERS))
    strings = pc.if_else(is_missing, None, strings)
    digits = pa.array([str(digit) for digit in BOOLEANS.values()], strings.type)
    strings = pc.coalesce(digits.take(pc.index_in(strings, pa.array(list(BOOLEANS)))), strings)
    strings = pc.replace_substring(strings, "−", "-")
    currencies = [sign for sign in "$€£¥" if pc.any(pc.match_substring(strings, sign)).as_py()]
    units = "%" + (currencies[0] if len(currencies) == 1 else "")
    strings = pc.replace_substring_regex(strings, rf"^([-+]?)[{units}]\pZ*|\pZ*[{units}]$", r"\1")
    strings = pc.replace_substring_regex(strings, r"^\((\d.*)\)$", r"-\1")
    unspaced = pc.replace_substring_regex(strings, r"[\pZ'’]", "")
    return pc.if_else(pc.match_substring_regex(strings, _SPACED_THOUSANDS), unspaced, strings)
