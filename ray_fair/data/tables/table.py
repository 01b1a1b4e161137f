"""A table of unconverted cells, whose errors name the file and line of a row."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.data.tables.normalization import normalize_name

UNNAMED_COLUMN = re.compile(r"Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True, eq=False)
class TableColumn:
    name: str
    cells: pa.ChunkedArray
    format_location: Callable[[int], str]
    """Maps a row index to its file and line, for error messages."""

    def make_error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.format_location(int(row))}: {message}")

    def make_value_error(self, value: str, message: str) -> InputError:
        """Return an error located at the first row that contains `value`."""
        values, codes = self.dictionary
        return self.make_error(int(np.argmax(codes == values.index(value))), message)

    def to_strings(self) -> pa.Array:
        """Return the cells as trimmed strings, with "" for null.

        Raises:
            InputError: The column's type, such as a list, has no string form.
        """
        try:
            cells = self.cells.cast(pa.large_string()).combine_chunks()
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:
            message = f"column {self.name} has type {self.cells.type}, not a number or string type."
            raise self.make_error(0, f"{message} List it under drop.") from None
        cells = pc.utf8_trim_whitespace(cells.fill_null(""))
        # The CSV parser keeps quotes that follow a space.
        if pc.any(pc.starts_with(cells, '"')).as_py():
            cells = pc.replace_substring_regex(cells, r'^"([^"]*)"$', r"\1")
        return cells

    @cached_property
    def dictionary(self) -> tuple[list[str], np.ndarray]:
        """The distinct strings in order of appearance, and each row's index into them."""
        encoded = self.to_strings().dictionary_encode()
        return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)

    @property
    def is_nested(self) -> bool:
        return bool(pa.types.is_nested(self.cells.type))

    def is_row_counter(self, starts: Sequence[int] = (0, 1)) -> bool:
        """Return whether the cells are consecutive integers from one of `starts`."""
        values, row_count = self.dictionary[0], len(self.cells)
        return len(values) == row_count and any(
            values == [str(start + row) for row in range(row_count)] for start in starts
        )


@dataclass(frozen=True)
class InputTable:
    path: Path
    columns: Sequence[TableColumn]
    separator: str | None = None

    @property
    def row_count(self) -> int:
        return len(self.columns[0].cells)

    def get_column(self, key: str, name: str) -> TableColumn:
        """Return the column `name`, which the dataset file's `key` refers to.

        Raises:
            InputError: No column, or more than one, has that name.
        """
        matches = [column for column in self.columns if column.name == name] or [
            column for column in self.columns if normalize_name(column.name) == normalize_name(name)
        ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{self.path} has {len(matches)} columns named {name}. Rename them.")
        names = [column.name for column in self.columns]
        raise make_missing_column_error(self.path, key, name, names)


def contains_bytes(cells: pa.ChunkedArray, pattern: bytes) -> bool:
    """Return whether the data buffers of the string `cells` contain `pattern`."""
    # Searching the buffers is faster than searching each cell.
    buffers = (chunk.buffers()[2] for chunk in cells.chunks)
    return any(buffer and pattern in buffer.to_pybytes() for buffer in buffers)


def make_missing_column_error(path: Path, key: str, name: str, names: Sequence[str]) -> InputError:
    """Return the error for a `key` whose value `name` is not among the column `names`."""
    hint = suggest_name(name, [other[:80] for other in names])
    if len(hint) >= 500:
        hint = f"{hint[:500]}..."
    return InputError(f"{path} has no column {name!r}, which the key {key} names. {hint}".strip())
