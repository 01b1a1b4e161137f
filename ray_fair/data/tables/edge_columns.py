"""Identifies the endpoint and weight columns of an edge list."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_fair.core.errors import InputError
from ray_fair.data.tables.node_ids import NodeIndex
from ray_fair.data.tables.normalization import normalize_name
from ray_fair.data.tables.table import UNNAMED_COLUMN, InputTable, TableColumn

ENDPOINT_NAME = re.compile(
    r"(.* )?(source|target|src|dst|dest|destination|from|to|head|tail|cit(ing|ed)|follow(er|e[de])"
    r"|sender|receiver|recipient)( ?(id|node|user))*"
    r"|(node|user|id|vertex|v|person|author|paper|friend)( ?id)? ?[012abuvij]( id)?"
    r"|[uvij]"
)
COLUMN_POSITION = re.compile(r"column ([1-9]\d{0,5})")
"""Refers to a column by its position, counting from 1."""

_WEIGHT_NAME = re.compile(r"(edge ?|link ?)?(weights?|w|wt|strength|count)")
_METADATA_NAME = re.compile(
    r"|#|unnamed: \d+|index level \d+|(edge|link|row)? ?(index|type)|(edge|link|row) ?id"
    r"|kind|relation|time(stamp)?|date|year"
)
_ZERO = r"(?i)^([-+−]?[$€£¥]?(0+[.,]?0*|[.,]0+)(e[-+]?\d+)?\pZ*[%$€£¥]?|false|no)$"
_NEGATIVE = r"^([-−][$€£¥]?[.,]?\d|\(\d[\d.,]*\)$)"
_NUMBER_OR_BOOLEAN = r"(?i)^([-+−(]?[$€£¥]?[.,]?\d|(true|yes)$)"
_FRACTION = r"^\d*[.,]\d*[1-9]\d*$"
_SAMPLE_ROW_COUNT = 10_000


def select_endpoint_columns(
    table: InputTable, nodes: NodeIndex, names: list[str] | None
) -> Sequence[TableColumn]:
    """Return the two columns of node ids: those in `names` (the key `ends`), or else inferred.

    Raises:
        InputError: More than one pair of columns may be the endpoints.
    """
    if names:
        return [_get_column(table, "ends", name) for name in names]
    named = [column for column in table.columns if _matches_name(ENDPOINT_NAME, column)]
    if len(named) == 2:
        return named
    unweighted = [column for column in table.columns if not _matches_name(_WEIGHT_NAME, column)]
    candidates = [column for column in unweighted if not _matches_name(_METADATA_NAME, column)]
    if len(candidates) < 2:
        candidates = unweighted
    if len(candidates) < 2:
        raise table.columns[0].make_error(
            0, "an edge needs two node ids, and this row has fewer. Check the separator and ends."
        )
    first, second, *others = candidates
    alternatives = [column for column in others if _contains_node_ids(column, nodes)]
    if not alternatives:
        return first, second
    if first.is_row_counter():
        reason = "the first column may number the rows or contain node ids"
    elif _are_attribute_columns(alternatives, [first, second], nodes):
        return first, second
    else:
        reason = "more than one pair of columns may be the endpoints"
    ranked = sorted(
        (column for column in candidates if _contains_node_ids(column, nodes)),
        key=lambda column: (column.is_row_counter(), -len(column.dictionary[0])),
    )
    example = ranked[:2] if len(ranked) > 1 else candidates[:2]
    references = [_format_reference(table, column) for column in candidates if column in example]
    raise first.make_error(
        0,
        f"{reason}. Set ends in the dataset file to the two columns of node ids, as in "
        f"ends: [{', '.join(references)}].",
    )


def compute_edge_mask(
    table: InputTable, endpoints: Sequence[TableColumn], weight_name: str | None
) -> np.ndarray:
    """Return a mask of shape [rows] that is False for the rows of weight 0.

    Args:
        table: The edge list.
        endpoints: The two columns of node ids.
        weight_name: The key `weight`, or None to infer the column.

    Raises:
        InputError: A weight is negative or missing, or a column with zeros may be the weight.
    """
    other_columns = [
        column for column in table.columns if column not in endpoints and not column.is_nested
    ]
    weight_column = (
        _get_column(table, "weight", weight_name)
        if weight_name
        else _find_weight_column(other_columns)
    )
    if weight_column is None:
        for column in other_columns:
            _check_not_weight_column(table, column)
        return np.ones(table.row_count, dtype=bool)
    is_zero = _match_cells(weight_column, _ZERO)
    is_number = _match_cells(weight_column, _NUMBER_OR_BOOLEAN)
    is_invalid = ~is_zero & (_match_cells(weight_column, _NEGATIVE) | ~is_number)
    if is_invalid.any():
        raise weight_column.make_error(
            int(is_invalid.argmax()),
            "the weight is negative or not a number, so this row may not be an edge. Remove such "
            "rows, or add weight: false to the dataset file to read every row as an edge.",
        )
    return ~is_zero


def _get_column(table: InputTable, key: str, name: str) -> TableColumn:
    position = COLUMN_POSITION.fullmatch(normalize_name(name))
    names = [normalize_name(column.name) for column in table.columns]
    if not position or normalize_name(name) in names:
        return table.get_column(key, name)
    if int(position[1]) > len(names):
        raise InputError(f"{table.path} has {len(names)} columns, but {key} refers to {name}.")
    return table.columns[int(position[1]) - 1]


def _format_reference(table: InputTable, column: TableColumn) -> str:
    """Return the value by which a key of the dataset file refers to `column`."""
    if UNNAMED_COLUMN.fullmatch(column.name):
        return f"column {table.columns.index(column) + 1}"
    return column.name


def _matches_name(pattern: re.Pattern[str], column: TableColumn) -> bool:
    return bool(pattern.fullmatch(normalize_name(column.name)))


def _match_cells(column: TableColumn, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(column.to_strings(), pattern).to_numpy(zero_copy_only=False)


def _contains_node_ids(column: TableColumn, nodes: NodeIndex) -> bool:
    """Return whether most leading cells of `column` are ids. One wrong id does not exclude it."""
    sample = replace(column, cells=column.cells[:_SAMPLE_ROW_COUNT])
    return not column.is_nested and bool((nodes.find_rows(sample) >= 0).mean() > 0.5)


def _are_attribute_columns(
    columns: Sequence[TableColumn], endpoints: Sequence[TableColumn], nodes: NodeIndex
) -> bool:
    """Return whether `columns` have too few distinct values to replace one of `endpoints`."""
    if not all(_contains_node_ids(column, nodes) for column in endpoints):
        return False
    max_count = max(1, min(len(column.dictionary[0]) for column in endpoints) // 2)
    return all(len(column.dictionary[0]) <= max_count for column in columns)


def _find_weight_column(columns: Sequence[TableColumn]) -> TableColumn | None:
    named = [column for column in columns if _matches_name(_WEIGHT_NAME, column)]
    named = [column for column in named if "weight" in normalize_name(column.name)] or named
    if len(named) == 1:
        return named[0]
    if not columns or not all(UNNAMED_COLUMN.fullmatch(column.name) for column in columns):
        return None
    # NetworkX appends {'weight': 1.5}, which is split at its spaces.
    for key_column, column in pairwise(columns):
        if _match_cells(key_column, r"^\{?'weight':$").all():
            return replace(
                column, cells=pa.chunked_array([pc.utf8_rtrim(column.to_strings(), ",}")])
            )
    # Fractions in the only other column are weights. Integers may be types or timestamps.
    return columns[0] if len(columns) == 1 and _match_cells(columns[0], _FRACTION).any() else None


def _check_not_weight_column(table: InputTable, column: TableColumn) -> None:
    """Reject `column` if treating it as the weight would change the graph."""
    if column.name.startswith("Unnamed: "):
        is_saved_index = column is table.columns[0] and len(column.dictionary[0]) == table.row_count
        if is_saved_index:
            return
    elif _matches_name(_METADATA_NAME, column) or normalize_name(column.name) == "id":
        return
    is_non_positive = _match_cells(column, f"{_ZERO}|{_NEGATIVE}")
    if is_non_positive.any():
        row, reference = int(is_non_positive.argmax()), _format_reference(table, column)
        raise column.make_error(
            row,
            f"{reference} is {column.to_strings()[row].as_py()[:80]}, so this row may not be an "
            f"edge. Add weight: {reference} to the dataset file to skip rows of weight 0, or "
            "weight: false to read every row as an edge.",
        )
