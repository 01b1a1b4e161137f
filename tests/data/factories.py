"""Writes and loads small dataset files."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import yaml

from ray_fair.core.errors import InputError
from ray_fair.data.sources import load_dataset

NODES = """\
user_id,age,income,member,gender,approved
12,30,1200.5,1,Male,granted
407,40,-0.25,0,Female,denied
9,50,31000.75,1,Female,
33,60,4.5,0,Male,granted
"""
EDGES = "12,407\n407,12\n9,33\n33,12\n9,9\n"
EXPECTED_EDGES = [[0, 1], [0, 3], [2, 3]]
KEYS = {"id": "user_id", "label": "approved", "positive": "granted", "sensitive": "gender"}
RANDOM_NODE_COUNT = 120


def write_dataset(directory, nodes=NODES, edges=EDGES, names=("nodes.csv", "edges.csv"), **keys):
    """Write the tables, given as text, bytes or frames, and return the dataset file's path."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in zip(names, (nodes, edges), strict=True):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    schema = {"nodes": names[0], "edges": names[1], **KEYS, **keys}
    (directory / "graph.yaml").write_text(yaml.safe_dump(schema))
    return directory / "graph.yaml"


def load_tables(directory, *tables, **keys):
    return load_dataset(write_dataset(directory, *tables, **keys))


def get_error_message(directory, *tables, **keys):
    with pytest.raises(InputError) as caught:
        load_tables(directory, *tables, **keys)
    return str(caught.value)


def load_columns(directory, separator=",", keys=None, **columns):
    """Load a table with row-number ids, the columns x, y and s, and one edge."""
    row_count = len(next(iter(columns.values())))
    alternating = [row % 2 for row in range(row_count)]
    columns = {"x": [7] * row_count, "y": alternating, "s": alternating, **columns}
    table = format_rows([columns, *zip(*columns.values(), strict=True)], delimiter=separator)
    roles = {"id": None, "label": "y", "positive": None, "sensitive": "s", "scale": "none"}
    return load_tables(directory, table, "0,1\n", **{**roles, **(keys or {})})


def format_rows(rows, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows(rows)
    return output.getvalue()


def make_random_tables(seed=0):
    """Return node and edge frames that match KEYS, in which user_id is the row number."""
    rng = np.random.default_rng(seed)
    nodes = pd.DataFrame(
        {
            "user_id": range(RANDOM_NODE_COUNT),
            "income": rng.normal(size=RANDOM_NODE_COUNT).round(4),
            "gender": rng.choice(["Male", "Female"], RANDOM_NODE_COUNT),
            "approved": rng.choice(["granted", "denied"], RANDOM_NODE_COUNT),
        }
    )
    pairs = rng.integers(RANDOM_NODE_COUNT, size=(5 * RANDOM_NODE_COUNT, 2))
    return nodes, pd.DataFrame(pairs, columns=["source", "target"])


def list_undirected_edges(pairs):
    """Return the distinct [u, v] with u < v, sorted."""
    edges = {(min(pair), max(pair)) for pair in np.asarray(pairs).tolist() if pair[0] != pair[1]}
    return [list(edge) for edge in sorted(edges)]
