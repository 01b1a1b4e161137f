"""The two Pokec regions of Dai and Wang (2021), with texts generated from their profiles."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ray_fair.data.dataset import Dataset
from ray_fair.data.tables.reader import PathsByName, read_tables
from ray_fair.data.tables.schema import DatasetSchema

_NUMERIC_COLUMNS = ("public", "completion_percentage", "gender", "AGE")
"""All other features are indicators."""


def read_pokec(paths: PathsByName, text: bool) -> Dataset:
    """Read the node table and edge list in `paths`, in that order. Generate texts if `text`."""
    node_file, edge_file = paths
    schema = DatasetSchema(
        nodes=node_file,
        edges=edge_file,
        id="user_id",
        label="I_am_working_in_field",
        unlabelled=["-1"],
        sensitive="region",
        scale="none",
    )
    dataset = read_tables(paths, schema)
    return replace(
        dataset,
        labels=np.minimum(dataset.labels, 1),
        class_names=("field 0", "other fields"),
        texts=_format_profiles(dataset.features, dataset.feature_names) if text else None,
    )


def _format_profiles(features: np.ndarray, names: tuple[str, ...]) -> tuple[str, ...]:
    """Join, in column order, `name: value` of each numeric column and each non-zero indicator."""
    is_numeric = np.isin(names, _NUMERIC_COLUMNS)
    display_names = np.array([name.replace("_", " ") for name in names], dtype=object)
    rows, columns = np.nonzero((features != 0) | is_numeric)
    phrases = display_names[columns]
    for column in np.flatnonzero(is_numeric):
        values, codes = np.unique(features[:, column], return_inverse=True)
        formatted = [f"{display_names[column]}: {value:g}" for value in values]
        phrases[columns == column] = np.array(formatted, dtype=object)[codes]
    row_starts = np.searchsorted(rows, np.arange(len(features) + 1)).tolist()
    phrase_list = phrases.tolist()
    return tuple("; ".join(phrase_list[start:end]) for start, end in pairwise(row_starts))
