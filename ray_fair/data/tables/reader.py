"""Reads a node table and its edges as a dataset, for dataset files and named datasets."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ray_fair.core.errors import InputError
from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.data.graph import to_undirected_edges
from ray_fair.data.tables.adjacency import read_adjacency
from ray_fair.data.tables.categories import read_groups, read_labels, read_split
from ray_fair.data.tables.edge_list import read_edge_list
from ray_fair.data.tables.features import (
    OneHotEncoding,
    encode_one_hot,
    read_features,
    select_feature_columns,
)
from ray_fair.data.tables.formats import MATRIX_FORMATS, read_input_file
from ray_fair.data.tables.node_ids import NodeIndex, check_row_number_ids
from ray_fair.data.tables.normalization import normalize_name
from ray_fair.data.tables.parser import RowsBySeparator, TableLayout, parse_table
from ray_fair.data.tables.schema import DatasetSchema
from ray_fair.data.tables.table import InputTable, TableColumn, make_missing_column_error

type PathsByName = Mapping[str, Path]
"""The local path of each file name in a schema."""

_COMPATIBLE_KEYS = [
    {"label", "sensitive"},
    {"id", "text"},
    {"keep", "categorical"},
    {"keep", "sensitive"},
    *({"drop", key} for key in ("id", "label", "sensitive", "split", "text")),
]
"""Pairs of keys that may refer to the same column."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TableDataset(Dataset):
    feature_names: tuple[str, ...]
    source_columns: tuple[str, ...]
    """The name of the table column from which each feature is derived."""
    kept_columns: frozenset[str]
    """The names of the columns under `keep`."""


def read_tables(paths: PathsByName, schema: DatasetSchema) -> TableDataset:
    """Read the node table and the edges that `schema` describes.

    Raises:
        InputError: A file is malformed or ambiguous, or contradicts `schema`.
    """
    path = paths[schema.nodes]
    detect_layout = partial(_detect_node_layout, path, schema)
    table = parse_table(read_input_file(path), "nodes", schema, detect_layout)
    keys_by_column = _map_columns_to_keys(table, schema)
    column_by_key = {key: column for column, keys in keys_by_column.items() for key in keys}

    nodes = NodeIndex(table, column_by_key.get("id"))
    sensitive, group_names = read_groups(column_by_key["sensitive"], schema)
    labels, class_names = (
        read_labels(column_by_key["label"], schema)
        if "label" in column_by_key
        else (np.full(table.row_count, UNKNOWN, dtype=np.int64), ())
    )
    split = read_split(column_by_key["split"]) if "split" in column_by_key else None
    edges = _read_edges(paths[schema.edges], table, nodes, schema)

    encodings = {
        column: encode_one_hot(column)
        for column, keys in keys_by_column.items()
        if "categorical" in keys
    }
    if schema.sensitive_is_feature:
        if keys_by_column[column_by_key["sensitive"]] - {"sensitive", "keep"}:
            raise InputError(
                f"{path}: column {schema.sensitive} is the label or is under drop, so it "
                "cannot be a feature. Remove sensitive_is_feature."
            )
        is_binary = len(group_names) == 2 and UNKNOWN not in sensitive
        names = {1: group_names[1]} if is_binary else dict(enumerate(group_names))
        encodings[column_by_key["sensitive"]] = OneHotEncoding(sensitive, names)
    unreferenced = [column for column in table.columns if column not in keys_by_column]
    selected = {*select_feature_columns(table, unreferenced, schema), *encodings}
    selected.update(column for column, keys in keys_by_column.items() if keys == {"keep"})
    columns = [column for column in table.columns if column in selected]
    features = read_features(table, columns, encodings, schema)
    return TableDataset(
        features=features.values,
        feature_names=features.names,
        source_columns=features.source_columns,
        kept_columns=frozenset(table.get_column("keep", name).name for name in schema.keep),
        edges=edges,
        labels=labels,
        sensitive=sensitive,
        class_names=class_names,
        group_names=group_names,
        split=split,
        texts=_read_texts(column_by_key["text"]) if "text" in column_by_key else None,
    )


def _read_edges(
    path: Path, node_table: InputTable, nodes: NodeIndex, schema: DatasetSchema
) -> np.ndarray:
    file = read_input_file(path)
    is_matrix = file.format in MATRIX_FORMATS
    pairs = (read_adjacency if is_matrix else read_edge_list)(file, nodes, schema)
    edges = to_undirected_edges(pairs, len(nodes))
    if not len(edges):
        raise InputError(f"{path} has no edge between two different nodes.")
    if schema.id is None and not is_matrix:
        check_row_number_ids(node_table, pairs)
    return edges


def _detect_node_layout(
    path: Path, schema: DatasetSchema, rows_by_separator: RowsBySeparator
) -> TableLayout:
    """Select as header the first row, under any separator, with the most of `schema`'s columns."""
    expected_names = {normalize_name(name) for _, name in schema.column_references}
    best_match_count, best_separator, header_index = 0, ",", 0
    for separator, rows in rows_by_separator.items():
        for index, row in enumerate(rows):
            match_count = len(expected_names.intersection(map(normalize_name, row.cells)))
            if match_count > best_match_count:
                best_match_count, best_separator, header_index = match_count, separator, index
            if match_count == len(expected_names):
                break
        if best_match_count == len(expected_names):
            break
    if not best_match_count:
        candidates = (row.cells for rows in rows_by_separator.values() for row in rows[:5])
        names = max(candidates, key=len, default=[])
        raise make_missing_column_error(path, *schema.column_references[0], names)
    header, *data_rows = rows_by_separator[best_separator][header_index:]
    return TableLayout(best_separator, header, data_rows[0] if data_rows else None)


def _map_columns_to_keys(table: InputTable, schema: DatasetSchema) -> dict[TableColumn, set[str]]:
    keys_by_column: dict[TableColumn, set[str]] = {}
    for key, name in schema.column_references:
        keys = keys_by_column.setdefault(table.get_column(key, name), set())
        for other_key in keys - {key}:
            if {key, other_key} not in _COMPATIBLE_KEYS:
                hint = (
                    "To make it a feature, add sensitive_is_feature: true instead."
                    if {key, other_key} == {"sensitive", "categorical"}
                    else "Remove one of them."
                )
                raise InputError(
                    f"{table.path}: column {name} is listed under both {other_key} and {key}. "
                    f"{hint}"
                )
        keys.add(key)
    return keys_by_column


def _read_texts(column: TableColumn) -> tuple[str, ...]:
    return tuple(" ".join(text.split()) for text in column.to_strings().to_pylist())
