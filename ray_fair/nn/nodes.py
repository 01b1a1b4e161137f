"""The graphs of a batch, and a set of nodes in each of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ray_fair.nn.backend import Backend
from ray_fair.nn.cache import ConstantCache
from ray_fair.nn.matmul import ROW_MULTIPLE
from ray_fair.nn.sparse import SparseMatrix

_MIN_PADDED_ROWS = 32 * ROW_MULTIPLE


@dataclass(frozen=True, eq=False)
class GraphInput:
    """The data of one graph that layers read. Runs with the same object share derived constants."""

    adjacency: sparse.csr_array
    """Entry (i, j) is the weight of the message from node j to node i."""
    features: np.ndarray | sparse.csr_array
    """Shape (nodes, channels)."""
    sensitive: np.ndarray
    """Each node's group, or -1 if the group is unknown."""
    backend: Backend

    @cached_property
    def all_nodes(self) -> np.ndarray:
        return np.arange(len(self.sensitive))

    @cached_property
    def dense_features(self) -> Tensor:
        """`features` as a read-only tensor on the device."""
        return to_dense_tensor(self.features, self.backend)

    def slice_adjacency(self, nodes: np.ndarray) -> sparse.csr_array:
        """Return the rows `nodes` of `adjacency`, without a copy if `nodes` is `all_nodes`."""
        return self.adjacency if nodes is self.all_nodes else self.adjacency[nodes]


def to_dense_tensor(matrix: np.ndarray | sparse.csr_array, backend: Backend) -> Tensor:
    """Return `matrix` as a dense tensor. A sparse matrix is converted after the GPU transfer."""
    if isinstance(matrix, np.ndarray) or backend.device == "cpu":
        return backend.to_tensor(matrix)
    return SparseMatrix(matrix, backend.device, backend.dtype).to_dense()


def select_rows(x: Tensor, flat_indices: Tensor) -> Tensor:
    """Return the rows of `x` (runs, nodes, ...) at a result of `NodeSet.get_flat_indices`."""
    return x.flatten(0, 1).index_select(0, flat_indices).unflatten(0, (len(x), -1))


class NodeSet(ConstantCache):
    """For each run, the nodes `indices[run]` of `graphs[run]`.

    Attributes:
        counts: The number of nodes of each run.
        size: The padded node count. A tensor over the set has shape (runs, size, ...), and its rows
            from `counts[run]` on are padding.
    """

    def __init__(self, graphs: Sequence[GraphInput], indices: Sequence[np.ndarray]) -> None:
        self.graphs, self.indices, self.backend = graphs, indices, graphs[0].backend
        self.counts = [len(nodes) for nodes in indices]
        self.size = max(1, *self.counts)
        if self.size > _MIN_PADDED_ROWS:
            self.size += -self.size % ROW_MULTIPLE

    def pad(self, values: Sequence[np.ndarray], fill_value: float = 0) -> Tensor:
        """Stack one array per run into shape (runs, size), with `fill_value` as the padding.

        Floating-point values get the backend's dtype, and all others int64.
        """
        dtype = np.result_type(*{run_values.dtype for run_values in values})
        padded = np.full((len(values), self.size), fill_value, dtype)
        for row, run_values in zip(padded, values, strict=True):
            row[: len(run_values)] = run_values
        return (
            self.backend.to_tensor(padded)
            if dtype.kind == "f"
            else self.backend.to_index_tensor(padded)
        )

    def get_flat_indices(self, local_indices: Sequence[np.ndarray], superset: NodeSet) -> Tensor:
        """Return this set's indices among the flattened rows of `superset`, for `select_rows`.

        `local_indices[run]` has the index of each node in `superset.indices[run]`.
        """
        padded = self.pad(local_indices)
        runs = torch.arange(len(padded), device=padded.device)[:, None]
        return (padded + runs * superset.size).flatten()

    @cached_property
    def sensitive(self) -> Tensor:
        """Each node's group, with shape (runs, size): -1 for unknown groups and for padding."""
        pairs = zip(self.graphs, self.indices, strict=True)
        return self.pad([graph.sensitive[nodes] for graph, nodes in pairs], -1)

    @cached_property
    def mean_weights(self) -> Tensor:
        """Weights of shape (runs, size) that average over each run's nodes: 0 for padding."""
        node_counts = self.backend.to_index_tensor(np.array(self.counts))[:, None]
        return self.make_mean_weights(
            torch.arange(self.size, device=node_counts.device) < node_counts
        )

    def make_mean_weights(self, mask: Tensor) -> Tensor:
        """Return weights that average over the true entries of `mask`, of shape (runs, size)."""
        weights = mask.to(self.backend.dtype)
        return weights / weights.sum(1, keepdim=True).clamp(min=1)
