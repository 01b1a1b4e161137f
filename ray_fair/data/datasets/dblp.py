"""DBLP as Hussain et al. (2022) prepared it: the largest component, with raw term counts."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.data.tables.reader import PathsByName, read_tables
from ray_fair.data.tables.schema import DatasetSchema

_AREAS = ("database", "data mining", "machine learning", "information retrieval")
_SCHEMA = DatasetSchema(
    nodes="dblp.csv",
    edges="dblp_relationship.txt",
    id="index",
    label="label",
    unlabelled=["0"],
    sensitive="gender",
    groups=["m", "f"],
    ungrouped=["none"],
    drop=["name"],
    encoding="latin-1",  # Latin-1 decodes any bytes. Only the dropped names are not ASCII.
)


def read_dblp(paths: PathsByName, task: str) -> Dataset:
    """Read DBLP with two classes if `task` is "binary", and with four otherwise."""
    authors = read_tables(paths, _SCHEMA)
    edges, node_count = authors.edges, len(authors.labels)
    graph = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    _, components = connected_components(graph, directed=False)
    node_mask = components == np.bincount(components).argmax()

    term_counts = sparse.csr_array(sparse.load_npz(paths["dblp_csr_emb.npz"]), dtype=np.float32)
    term_counts.check_format()
    areas = authors.labels[node_mask]
    is_binary = task == "binary"
    return Dataset(
        features=term_counts[node_mask].sorted_indices(),
        edges=(np.cumsum(node_mask) - 1)[edges[node_mask[edges[:, 0]]]],
        labels=np.where(areas == UNKNOWN, UNKNOWN, areas == 0) if is_binary else areas,
        sensitive=authors.sensitive[node_mask],
        class_names=("other areas", "database") if is_binary else _AREAS,
        group_names=authors.group_names,
    )
