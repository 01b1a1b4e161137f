"""Reads an edge list: two columns of node ids, with an optional header and further columns."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ray_fair.core.errors import InputError
from ray_fair.data.tables.edge_columns import (
    COLUMN_POSITION,
    ENDPOINT_NAME,
    compute_edge_mask,
    select_endpoint_columns,
)
from ray_fair.data.tables.formats import InputFile
from ray_fair.data.tables.node_ids import MIN_ROWS_FOR_ID_CHECKS, NodeIndex
from ray_fair.data.tables.normalization import normalize_name, parse_decimal
from ray_fair.data.tables.parser import RowsBySeparator, TableLayout, TextRow, parse_table
from ray_fair.data.tables.schema import DatasetSchema
from ray_fair.data.tables.table import UNNAMED_COLUMN, InputTable

# A spreadsheet error such as #REF! is an invalid id, not a comment.
_COMMENT = re.compile(r"%|#(?![A-Z/0]+[!?]$|N/A$)")
_MAX_HEADERLESS_COLUMN_COUNT = 4
_ID_SAMPLE_SIZE = 1_000


def read_edge_list(file: InputFile, nodes: NodeIndex, schema: DatasetSchema) -> np.ndarray:
    """Return the node rows of each edge in `file`, with shape [edges, 2].

    Raises:
        InputError: An id is unknown, or the header, endpoints or weights are ambiguous.
    """
    detector = _EdgeLayoutDetector(file.path, nodes, schema.ends)
    table = parse_table(file, "edges", schema, detector.detect_layout)
    endpoints = select_endpoint_columns(table, nodes, schema.ends)
    pairs = np.column_stack([nodes.resolve_rows(column) for column in endpoints])
    if not schema.ends:
        _check_numbered_header(table, pairs)
    if schema.weight is False:
        return pairs
    return pairs[compute_edge_mask(table, endpoints, schema.weight)]


def _check_numbered_header(table: InputTable, pairs: np.ndarray) -> None:
    """Reject a first row `0,1` that does not follow the pattern of the other `pairs`."""
    is_numbered = all(
        UNNAMED_COLUMN.fullmatch(column.name) and column.cells[0].as_py() == str(index)
        for index, column in enumerate(table.columns)
    )
    if not is_numbered or len(pairs) < MIN_ROWS_FOR_ID_CHECKS:
        return
    steps = np.diff(pairs[:MIN_ROWS_FOR_ID_CHECKS], axis=0)
    is_sorted = (steps >= 0).all(axis=0).any()
    # If the other rows list each edge in both directions, the first row is not one of them.
    keys, reversed_keys = (np.sort(pairs[1:] @ bases) for bases in ([1 << 31, 1], [1, 1 << 31]))
    if not is_sorted or np.array_equal(keys, reversed_keys):
        raise table.columns[0].make_error(
            0,
            "this line may be an edge, or the header that pandas writes for unnamed columns. Add "
            "ends: [0, 1] to the dataset file if it is a header, or ends: [column 1, column 2] if "
            "it is an edge.",
        )


@dataclass(frozen=True)
class _EdgeLayoutDetector:
    """Distinguishes an edge list's titles, comments and header from its first edge."""

    path: Path
    nodes: NodeIndex
    endpoint_names: list[str] | None

    def detect_layout(self, rows_by_separator: RowsBySeparator) -> TableLayout:
        def score_separator(separator: str) -> tuple[int, int]:
            rows = rows_by_separator[separator]
            edge_count = sum(self._count_ids(row) >= 2 for row in rows)
            return edge_count, sum(len(row.cells) >= 2 for row in rows)

        separator = max(rows_by_separator, key=score_separator)
        rows = [row for row in rows_by_separator[separator] if not self._is_comment(row)]
        for row in rows_by_separator[separator]:
            next_row = next((other for other in rows if other.line > row.line), None)
            if self._is_header(row, next_row):
                return TableLayout(separator, row, next_row)
            if self._count_ids(row) >= 2 and row in rows:
                break
        names = self.endpoint_names or []
        if not all(COLUMN_POSITION.fullmatch(normalize_name(name)) for name in names):
            raise InputError(
                f"{self.path} has no header with {' and '.join(names)}, which the key ends names. "
                "Without a header, use positions, as in ends: [column 1, column 2]."
            )
        if not rows:
            return TableLayout(separator, None, None)

        start_index = next((index for index, row in enumerate(rows) if self._is_edge(row)), 0)
        if start_index > 0 and len(rows[start_index - 1].cells) == len(rows[start_index].cells):
            return TableLayout(separator, rows[start_index - 1], rows[start_index])
        if not names:
            self._check_first_edge(rows[start_index])
        return TableLayout(separator, None, rows[start_index])

    def _count_ids(self, row: TextRow) -> int:
        return sum(cell in self.nodes for cell in row.cells[:_MAX_HEADERLESS_COLUMN_COUNT])

    def _is_comment(self, row: TextRow) -> bool:
        return bool(_COMMENT.match(row.cells[0])) and row.cells[0] not in self.nodes

    def _is_header(self, row: TextRow, next_row: TextRow | None) -> bool:
        keys = [normalize_name(cell) for cell in row.cells]
        if next_row and any(keys[len(next_row.cells) :]):
            return False  # A sentence that was split at its spaces.
        if self.endpoint_names:
            return all(normalize_name(name) in keys for name in self.endpoint_names)
        # pandas names unnamed columns 0, 1 and so on.
        if keys[:3] == ["", "0", "1"] or (keys[:2] == ["0", "1"] and not self._count_ids(row)):
            return True
        endpoint_count = sum(bool(ENDPOINT_NAME.fullmatch(key)) for key in keys)
        return endpoint_count >= 2 and not self._count_ids(row)

    def _is_edge(self, row: TextRow) -> bool:
        """Return whether `row` resembles an edge.

        Unknown ids also match, so that an invalid first edge is not skipped as a title.
        """
        pair = row.cells[:2]
        return len(pair) == 2 and (
            self._count_ids(row) >= 2
            or any(cell in self.nodes for cell in pair)
            or self._id_patterns.issuperset(map(_get_id_pattern, pair))
        )

    @cached_property
    def _id_patterns(self) -> set[str]:
        return {_get_id_pattern(node_id) for node_id in self.nodes.ids[:_ID_SAMPLE_SIZE]}

    def _check_first_edge(self, row: TextRow) -> None:
        location = f"{self.path}, line {row.line}"
        if len(row.cells) > 1 and not self._count_ids(row) and parse_decimal(row.cells[0]) is None:
            left, right = row.cells[:2]
            raise InputError(
                f"{location}: neither {left!r} nor {right!r} is {self.nodes.description}. "
                f"If this line is a header, add ends: [{left}, {right}] to the dataset file."
            )
        value_count = sum(
            cell in self.nodes or parse_decimal(cell) is not None for cell in row.cells
        )
        if value_count > _MAX_HEADERLESS_COLUMN_COUNT:
            raise InputError(
                f"{location}: this row has {value_count:,} values, like a matrix. Write one edge "
                "per line. If the other columns are attributes, set ends in the dataset file, as "
                "in ends: [column 1, column 2]."
            )


def _get_id_pattern(node_id: str) -> str:
    """Return one pattern for `user_17` and `user_8`, and one for all numbers."""
    if parse_decimal(node_id) is not None:
        return "number"
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", node_id))
