"""Builds the feature matrix of a node table."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ray_fair.core.errors import InputError
from ray_fair.data.tables.categories import CategoricalColumn
from ray_fair.data.tables.limits import MAX_CATEGORIES, MAX_DENSE_CELLS, MAX_FEATURES
from ray_fair.data.tables.node_ids import MIN_ROWS_FOR_ID_CHECKS, parse_unique_integers
from ray_fair.data.tables.normalization import normalize_name
from ray_fair.data.tables.numbers import NumberParser
from ray_fair.data.tables.schema import DatasetSchema
from ray_fair.data.tables.table import UNNAMED_COLUMN, InputTable, TableColumn

_ID_NAME = re.compile(r"(.* )?(id|idx|index)|(node|user)(id)?|#")
_SPLIT_NAME = re.compile(r"split|(train|val|valid|validation|test) (mask|index)|is (train|test)")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_BLOCK_COLUMN_COUNT = 16


class OneHotEncoding(NamedTuple):
    codes: np.ndarray
    """The category of each row, with shape [rows]."""
    names: dict[int, str]
    """The name of each code that becomes a 0/1 feature."""


class FeatureMatrix(NamedTuple):
    values: np.ndarray
    """float32, with shape [nodes, features]."""
    names: tuple[str, ...]
    source_columns: tuple[str, ...]
    """The name of the table column from which each feature is derived."""


def select_feature_columns(
    table: InputTable, columns: Sequence[TableColumn], schema: DatasetSchema
) -> list[TableColumn]:
    """Return `columns` without the unnamed ones that are blank or a saved row index.

    Raises:
        InputError: A column appears to contain ids, a split or a duplicate of the label.
    """
    name_counts = Counter(column.name for column in table.columns)
    selected = []
    for column in columns:
        name = column.name
        if name_counts[name] > 1:
            raise InputError(
                f"{table.path} has {name_counts[name]} columns named {name}. Rename them."
            )
        if UNNAMED_COLUMN.fullmatch(name):
            is_index = parse_unique_integers(column) if schema.id else column.is_row_counter([0])
            if is_index or column.dictionary[0] == [""]:
                continue
            raise InputError(
                f'{table.path}: a column has no name. Give it one, or list "{name}" under drop, '
                "or set it as id."
            )
        if reason := _describe_non_feature(column, schema):
            raise InputError(
                f"{table.path}: column {name} {reason} To use it as a feature, list it under keep."
            )
        selected.append(column)
    return selected


def _describe_non_feature(column: TableColumn, schema: DatasetSchema) -> str | None:
    """Return why `column` is probably not a feature, and the fix, or None."""
    key = normalize_name(column.name)
    if _SPLIT_NAME.fullmatch(key):
        return "marks a split. Set it as split, or list it under drop."
    # pandas renames a duplicate column NAME to NAME.1.
    if schema.label and re.fullmatch(rf"{re.escape(normalize_name(schema.label))}\.\d+", key):
        return "is named like a duplicate of the label. List it under drop."
    if not schema.id and (values := parse_unique_integers(column)):
        is_range = max(values) - min(values) + 1 == len(values) >= MIN_ROWS_FOR_ID_CHECKS
        if is_range or _ID_NAME.fullmatch(key):
            return (
                f"looks like node ids. Add id: {column.name} if the edges use it, or else list "
                "it under drop."
            )
    return None


def encode_one_hot(column: TableColumn) -> OneHotEncoding:
    """Encode `column` with one code per non-empty value."""
    categorical = CategoricalColumn.from_column(
        column, MAX_CATEGORIES, "List it under drop instead of categorical."
    )
    order = [key for key in categorical.spellings if key]
    names = dict(enumerate(categorical.get_names(order)))
    return OneHotEncoding(categorical.encode_rows(order), names)


def read_features(
    table: InputTable,
    columns: Sequence[TableColumn],
    encodings: dict[TableColumn, OneHotEncoding],
    schema: DatasetSchema,
) -> FeatureMatrix:
    """Return the scaled features of `columns`. Those without `encodings` are parsed as numbers.

    Raises:
        InputError: The matrix exceeds a size limit, or a value is missing or not a number.
    """
    numeric_columns = [column for column in columns if column not in encodings]
    feature_count = len(numeric_columns) + sum(len(names) for _, names in encodings.values())
    if feature_count > MAX_FEATURES or table.row_count * feature_count > MAX_DENSE_CELLS:
        raise InputError(
            f"{table.path} gives {table.row_count:,} nodes × {feature_count:,} features. The "
            f"limits are {MAX_FEATURES:,} features and {MAX_DENSE_CELLS:,} values. List columns "
            "under drop, starting with categorical ones that have many values."
        )
    parser = NumberParser(numeric_columns, table.separator, schema.decimal)

    def iterate_features() -> Iterator[tuple[TableColumn, str, np.ndarray]]:
        for column in columns:
            if encoding := encodings.get(column):
                for code, name in encoding.names.items():
                    indicator = (encoding.codes == code).astype(np.float64)
                    yield column, f"{column.name}={name}", indicator
            else:
                values = parser.parse_column(column)
                yield column, column.name, _impute_missing_values(column, values, schema.fill)

    matrix = np.empty((table.row_count, feature_count), dtype=np.float32)
    # Writing one column at a time would touch a new cache line for every value.
    block = np.empty((min(feature_count, _BLOCK_COLUMN_COUNT), table.row_count), dtype=np.float32)
    names, source_columns = [], []
    for index, (column, name, values) in enumerate(iterate_features()):
        names.append(name)
        source_columns.append(column.name)
        offset = index % len(block)
        # Adding zero turns -0.0 into 0.0, which would otherwise change the checksum.
        block[offset] = (
            _standardize_values(values) if schema.scale == "standard" else values
        ) + 0.0
        if offset == len(block) - 1 or index == feature_count - 1:
            matrix[:, index - offset : index + 1] = block[: offset + 1].T
    return FeatureMatrix(matrix, tuple(names), tuple(source_columns))


def _impute_missing_values(column: TableColumn, values: np.ndarray, fill: str | None) -> np.ndarray:
    if np.abs(values).max() <= _FLOAT32_MAX:
        return values
    is_missing, overflows = np.isnan(values), np.abs(values) > _FLOAT32_MAX
    if overflows.any():
        row = int(overflows.argmax())
        message = f"{values[row]} in column {column.name} is too large for float32. Correct it."
        raise column.make_error(row, message)
    if is_missing.all():
        raise column.make_error(0, f"column {column.name} is empty. List it under drop.")
    if fill is None:
        raise column.make_error(
            int(is_missing.argmax()),
            f"column {column.name} has no value ({is_missing.sum():,} missing in total). Fill "
            "them in, list the column under drop, or add fill: mean or fill: zero to the dataset "
            "file.",
        )
    return np.where(is_missing, values[~is_missing].mean() if fill == "mean" else 0, values)


def _standardize_values(values: np.ndarray) -> np.ndarray:
    centered = values - values.mean()
    std = np.sqrt(np.square(centered).mean())
    is_constant = not std or values.min() == values.max()
    return np.zeros_like(values) if is_constant else centered / std
