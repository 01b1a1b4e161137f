"""Parses delimited text, Parquet files and worksheets into an `InputTable`."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ray_fair.core.errors import InputError
from ray_fair.data.tables import limits
from ray_fair.data.tables.formats import MATRIX_FORMATS, SUPPORTED_FORMATS, FileFormat, InputFile
from ray_fair.data.tables.schema import DatasetSchema
from ray_fair.data.tables.table import InputTable, TableColumn, contains_bytes
from ray_fair.data.tables.workbook import convert_sheet_to_csv

_SEPARATORS = (",", "\t", ";", "|", " ")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_MAX_ROW_BYTES = 1 << 24


class TextRow(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class TableLayout:
    separator: str
    header: TextRow | None
    first_data_row: TextRow | None


type RowsBySeparator = dict[str, list[TextRow]]
"""The leading rows of a file, split by each candidate separator."""
type LayoutDetector = Callable[[RowsBySeparator], TableLayout]


def parse_table(
    file: InputFile, role: str, schema: DatasetSchema, detect_layout: LayoutDetector
) -> InputTable:
    """Parse `file` without converting its cells.

    Args:
        file: The decompressed file.
        role: "nodes" or "edges".
        schema: Provides the text encoding and the worksheet name.
        detect_layout: Selects the separator and header of delimited text.

    Raises:
        InputError: The file is malformed, empty or over a size limit.
    """
    if file.format in MATRIX_FORMATS:
        raise InputError(
            f"{file.path} has the format {file.format.value}, which has no column names and is "
            "supported only for edges. Save the nodes as CSV, Parquet or .xlsx."
        )
    try:
        if file.format is FileFormat.PARQUET:
            return _parse_parquet(file)
        if file.format is FileFormat.XLSX:
            text = convert_sheet_to_csv(file, role, getattr(schema, f"{role}_sheet"))
            return _parse_delimited_text(file.path, text, (",",), detect_layout)
        text = _decode_text(file, schema.encoding)
        return _parse_delimited_text(file.path, text, _SEPARATORS, detect_layout)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"{file.path} cannot be read as a table: {error}") from None


def _decode_text(file: InputFile, encoding: str) -> str:
    try:
        return file.content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = file.content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file.path}, line {line_number}: the file is not {encoding} text. Save it as CSV "
            "UTF-8, or set encoding in the dataset file, as in encoding: cp1252. "
            f"{SUPPORTED_FORMATS}"
        ) from None


def _parse_parquet(file: InputFile) -> InputTable:
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(pa.BufferReader(file.content))
    metadata = parquet.metadata
    byte_count = sum(
        metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)
    )
    cell_count = metadata.num_rows * metadata.num_columns
    if cell_count > limits.MAX_DENSE_CELLS or byte_count > limits.MAX_FILE_BYTES:
        raise InputError(
            f"{file.path} has {cell_count:,} cells in {byte_count:,} bytes. The limits for a "
            f"table are {limits.MAX_DENSE_CELLS:,} cells and {limits.MAX_FILE_BYTES:,} bytes."
        )
    table = parquet.read(use_threads=False)
    table.validate(full=True)
    path = file.path
    return _build_table(path, table.column_names, table, lambda row: f"{path}, row {row + 1}", None)


def _parse_delimited_text(
    path: Path, text: str, separators: Sequence[str], detect_layout: LayoutDetector
) -> InputTable:
    lines = [
        line.group() for line in islice(_LINE.finditer(text), 2 * limits.HEADER_SEARCH_ROW_COUNT)
    ]
    head = "".join(lines)
    if not head.strip():
        raise InputError(f"{path} is empty.")
    if "\0" in head:
        raise InputError(f"{path} contains NUL bytes, so it is not text. {SUPPORTED_FORMATS}")
    layout = detect_layout(
        {
            separator: list(
                islice(_iterate_rows(path, head, separator), limits.HEADER_SEARCH_ROW_COUNT + 1)
            )
            for separator in separators
        }
    )
    separator, first_row = layout.separator, layout.first_data_row
    if first_row is None:
        raise InputError(f"{path} has no rows of data.")
    names = _get_column_names(layout.header, first_row)
    if len(names) > limits.MAX_FEATURES:
        raise InputError(f"{path} has over {limits.MAX_FEATURES:,} columns, the limit for a table.")
    body = text[sum(map(len, lines[: first_row.line - 1])) :]

    def iterate_body(strict: bool = False) -> Iterator[TextRow]:
        return _iterate_rows(path, body, separator, first_row.line, strict)

    has_quotes = '"' in body
    try:
        table = _read_csv(body, separator, len(names), has_quotes)
    except pa.ArrowInvalid:
        if (stripped := _strip_padding(text, separator)) != text:
            return _parse_delimited_text(path, stripped, separators, detect_layout)
        for row in iterate_body(strict=True):
            if len(row.cells) != len(names):
                raise InputError(
                    f"{path}, line {row.line}: expected {len(names)} cells, found "
                    f"{len(row.cells)}. Complete or remove the row, and quote any value that "
                    f"contains {separator!r}."
                ) from None
        raise
    # Arrow merges the rows after an unclosed quote into one cell; the strict parser raises.
    if has_quotes and any(
        contains_bytes(cells, b"\n") or contains_bytes(cells, b"\r") for cells in table.columns
    ):
        for _ in iterate_body(strict=True):
            pass

    def format_location(row: int) -> str:
        return f"{path}, line {next(islice(iterate_body(), row, None), first_row).line}"

    return _build_table(path, names, _drop_blank_rows(table), format_location, separator)


def _iterate_rows(
    path: Path, text: str, separator: str, first_line_number: int = 1, strict: bool = False
) -> Iterator[TextRow]:
    """Yield the non-blank rows. Too slow for more than layout detection and error messages."""
    if separator == " ":
        text = _collapse_spaces(text)
    csv.field_size_limit(_MAX_ROW_BYTES)
    lines = (match.group() for match in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, strict=strict)
    line_number = first_line_number
    try:
        for cells in reader:
            if any(stripped := [cell.strip().strip('"') for cell in cells]):
                yield TextRow(line_number, stripped)
            line_number = first_line_number + reader.line_num
    except csv.Error:
        raise InputError(
            f'{path}, line {line_number}: a value opens with a quote (") and does not end with '
            "one. Quote the whole value, and double the quotes inside it."
        ) from None


def _collapse_spaces(text: str) -> str:
    """Replace each run of spaces and tabs with one space, and trim each line."""
    text = text.replace("\t", " ")
    while "  " in text:
        text = text.replace("  ", " ")
    for newline in "\n\r":
        if newline in text:
            text = text.replace(" " + newline, newline).replace(newline + " ", newline)
    return text.strip(" ")


def _strip_padding(text: str, separator: str) -> str:
    """Empty the rows without values and remove spaces before quotes, which Arrow rejects."""
    escaped = re.escape(separator)
    text = re.sub(rf"([\r\n])[ \t{escaped}]+(?![^\r\n])", r"\1", text)
    return re.sub(rf'({escaped}) +"', r'\1"', text)


def _get_column_names(header: TextRow | None, first_row: TextRow) -> list[str]:
    column_count = len(first_row.cells)
    if header is None:
        return [""] * column_count
    if any(header.cells[column_count:]) or any(first_row.cells[len(header.cells) :]):
        return header.cells
    # Only the header, or only the data rows, may have a trailing separator.
    return (header.cells + [""] * column_count)[:column_count]


def _read_csv(body: str, separator: str, column_count: int, has_quotes: bool) -> pa.Table:
    if separator == " ":
        body = _collapse_spaces(body)
    names = [str(index) for index in range(column_count)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(body.encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_MAX_ROW_BYTES),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=has_quotes),
        # Cells stay strings until their column's role is known, so no id is rounded as a float.
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    row_has_value = None
    for cells in table.columns:
        has_value = pc.binary_length(pc.ascii_trim_whitespace(cells)).cast(pa.bool_())
        row_has_value = has_value if row_has_value is None else pc.or_(row_has_value, has_value)
        if pc.all(row_has_value).as_py():
            return table
    return table.filter(row_has_value)


def _build_table(
    path: Path,
    names: Sequence[str],
    table: pa.Table,
    format_location: Callable[[int], str],
    separator: str | None,
) -> InputTable:
    if not len(table):
        raise InputError(f"{path} has no rows of data.")
    columns = [
        TableColumn(name.strip() or f"Unnamed: {index}", cells, format_location)
        for index, (name, cells) in enumerate(zip(names, table.columns, strict=True))
    ]
    return InputTable(path, columns, separator)
