"""Converts a worksheet of an .xlsx file to CSV, so that one parser finds headers and titles."""

import csv
import io
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.data.tables import limits
from ray_fair.data.tables.formats import InputFile


def convert_sheet_to_csv(file: InputFile, role: str, sheet_name: str | None) -> str:
    """Return one worksheet as CSV text in which line n is row n.

    Args:
        file: The workbook.
        role: "nodes" or "edges".
        sheet_name: The worksheet. By default, the only non-empty one or the one named `role`.

    Raises:
        InputError: The workbook is corrupt or too large, or the worksheet is ambiguous.
    """
    import openpyxl

    try:
        with (
            # openpyxl warns about styles and extensions, which do not affect cell values.
            warnings.catch_warnings(action="ignore"),
            closing(
                openpyxl.load_workbook(io.BytesIO(file.content), read_only=True, data_only=True)
            ) as workbook,
        ):
            rows = _read_rows(file, _select_sheet(file, workbook.worksheets, role, sheet_name))
    except InputError:
        raise
    except Exception as error:  # openpyxl has no common exception type for corrupt files.
        raise InputError(f"{file.path} cannot be read as a workbook: {error}") from None
    columns = sorted({column for row in rows for column in row})
    _check_cell_count(file, len(rows) * len(columns))
    output = io.StringIO()
    csv.writer(output).writerows([row.get(column, "") for column in columns] for row in rows)
    return output.getvalue()


def _select_sheet(file: InputFile, sheets: list[Any], role: str, sheet_name: str | None) -> Any:
    if sheet_name is None:
        sheets = [sheet for sheet in sheets if any(_iterate_rows(file, sheet))] or sheets[:1]
        if len(sheets) == 1:
            return sheets[0]
    for sheet in sheets:
        if sheet.title.strip().casefold() == (sheet_name or role).casefold():
            return sheet
    titles = [sheet.title for sheet in sheets]
    if sheet_name is not None:
        raise InputError(
            f"{file.path} has no sheet {sheet_name!r}. {suggest_name(sheet_name, titles)}"
        )
    raise InputError(
        f"{file.path} has the sheets {', '.join(titles)}. Set {role}_sheet in the dataset file "
        f"to the one that contains the {role}."
    )


def _read_rows(file: InputFile, sheet: Any) -> list[dict[int, str]]:
    rows, character_count = [], 0
    for row in _iterate_rows(file, sheet):
        # Cells share strings, so the text can be far larger than the workbook's XML.
        character_count += sum(map(len, row.values()))
        if character_count > limits.MAX_FILE_BYTES:
            raise InputError(
                f"{file.path} has over {limits.MAX_FILE_BYTES:,} characters, the limit for a table."
            )
        rows.append(row)
    return rows


def _iterate_rows(file: InputFile, sheet: Any) -> Iterator[dict[int, str]]:
    """Yield each row's non-empty cells by column index."""
    sheet.reset_dimensions()  # Some writers store dimensions that would truncate the sheet.
    cell_count = 0
    for row in sheet.iter_rows(values_only=True):
        cell_count += max(len(row), 1)
        _check_cell_count(file, cell_count)
        yield {
            column: " ".join(str(value).splitlines())
            for column, value in enumerate(row)
            if value is not None
        }


def _check_cell_count(file: InputFile, cell_count: int) -> None:
    if cell_count > limits.MAX_DENSE_CELLS:
        raise InputError(
            f"{file.path} has over {limits.MAX_DENSE_CELLS:,} cells, the limit for a table."
        )
