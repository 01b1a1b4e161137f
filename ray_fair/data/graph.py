"""The canonical form of a graph's edges."""

import numpy as np


def to_undirected_edges(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Remove the direction, duplicates and self-loops of `pairs`.

    Args:
        pairs: Node indices below `node_count`, with shape [pairs, 2].
        node_count: The number of nodes in the graph.

    Returns:
        Sorted int64 rows (u, v) with u < v, with shape [edges, 2].
    """
    sources, targets = pairs.astype(np.int64, copy=False).T
    keys = np.minimum(sources, targets) * node_count + np.maximum(sources, targets)
    keys = keys[sources != targets]
    # np.unique hashes integers before it sorts them, which is many times slower here.
    keys.sort()
    return np.column_stack(np.divmod(keys[np.diff(keys, prepend=-1) != 0], node_count))
