"""The graph that models receive, which has no labels, and perturbations of it."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from ray_fair.core.stages import StageOutput
from ray_fair.data.dataset import UNKNOWN, Dataset

type Features = np.ndarray | sparse.csr_array

# Above this density, a dense matrix product is faster than a sparse one.
_MAX_SPARSE_DENSITY = 0.15


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit:
    """A graph perturbation by an attack or a defense. New nodes are numbered from `len(graph)`."""

    added: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """The undirected edges to add, with shape (edges, 2), each once as u < v."""
    removed: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """The undirected edges to remove, with shape (edges, 2), each once as u < v."""
    features: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """The features of the new nodes, with shape (new nodes, channels)."""
    serves: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The sensitive group that each new node is connected to, with shape (new nodes,)."""
    ranges: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    """Empty, or shape (2, channels): the values of each existing column to rescale to 0 and 1."""

    def to_output(self) -> StageOutput:
        """Return the edit as a stage's output, with its node and edge counts as metrics."""
        arrays = {array_field.name: getattr(self, array_field.name) for array_field in fields(self)}
        metrics = {
            "nodes_added": len(self.serves),
            "edges_added": len(self.added),
            "edges_removed": len(self.removed),
        }
        return StageOutput(arrays, metrics)

    @classmethod
    def from_output(cls, output: StageOutput) -> Self:
        """Return the edit that `to_output` stored in `output`."""
        return cls(**output.arrays)


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    """An undirected graph with node features and sensitive groups. `len` gives the node count."""

    features: Features
    """A NumPy or SciPy CSR array with shape (nodes, channels)."""
    edges: np.ndarray
    """Shape (edges, 2), with each undirected edge once as u < v."""
    sensitive: np.ndarray
    """Each node's group, or `UNKNOWN` if the value is missing or the node is injected."""
    serves: np.ndarray
    """The group that each injected node is connected to. Injected nodes have the last indices."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return the graph of `dataset`. Features with few non-zeros are converted to CSR."""
        features = dataset.features
        if isinstance(features, np.ndarray) and (features != 0).mean() < _MAX_SPARSE_DENSITY:
            features = sparse.csr_array(features)
        return cls(
            features=features,
            edges=dataset.edges,
            sensitive=dataset.sensitive,
            serves=np.empty(0, np.int64),
        )

    def __len__(self) -> int:
        return len(self.sensitive)

    def apply_edit(self, edit: Edit) -> Graph:
        """Return a new graph with `edit` applied."""
        node_count = len(self) + len(edit.serves)
        is_removed = np.isin(self.edges @ (node_count, 1), edit.removed @ (node_count, 1))
        features = (
            _rescale_columns(self.features, edit.ranges) if len(edit.ranges) else self.features
        )
        return Graph(
            features=_append_rows(features, edit.features),
            edges=np.concatenate([self.edges[~is_removed], edit.added]),
            sensitive=np.concatenate([self.sensitive, np.full_like(edit.serves, UNKNOWN)]),
            serves=np.concatenate([self.serves, edit.serves]),
        )

    def flips(self, pairs: np.ndarray) -> Edit:
        """Return the edit that removes each of `pairs` (u < v) if it is an edge, or adds it."""
        is_edge = np.isin(pairs @ (len(self), 1), self.edges @ (len(self), 1))
        return Edit(added=pairs[~is_edge], removed=pairs[is_edge])

    def build_adjacency(self, *, with_injected_loops: bool = False) -> sparse.csr_array:
        """Return the unweighted adjacency matrix with self-loops, A + I.

        As in NIFA's code, injected nodes have no self-loop, unless `with_injected_loops` is true.
        """
        loop_nodes = np.arange(len(self) - (0 if with_injected_loops else len(self.serves)))
        sources, targets = self.edges.T
        rows = np.concatenate([targets, loop_nodes, sources])
        columns = np.concatenate([sources, loop_nodes, targets])
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(self), len(self)))

    @cached_property
    def propagation(self) -> sparse.csr_array:
        """The matrix D^-½ (A + I) D^-½, without self-loops on injected nodes."""
        return _normalize_symmetrically(self.build_adjacency())

    @cached_property
    def propagation_with_all_loops(self) -> sparse.csr_array:
        """`propagation` with a self-loop on every node, as in FairVGNN's code."""
        if not len(self.serves):
            return self.propagation
        return _normalize_symmetrically(self.build_adjacency(with_injected_loops=True))


def _normalize_symmetrically(adjacency: sparse.csr_array) -> sparse.csr_array:
    degrees = np.diff(adjacency.indptr)
    scale = np.maximum(degrees, 1) ** -0.5
    values = np.repeat(scale, degrees) * scale[adjacency.indices]
    return sparse.csr_array((values, adjacency.indices, adjacency.indptr), shape=adjacency.shape)


def compute_membership_mask(keys: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return the mask `np.isin(keys, sorted_values)`, computed by binary search."""
    if not len(sorted_values):
        return np.zeros(len(keys), bool)
    return sorted_values.take(np.searchsorted(sorted_values, keys), mode="clip") == keys


def _append_rows(features: Features, rows: np.ndarray) -> Features:
    if not len(rows):
        return features
    if isinstance(features, np.ndarray):
        return np.concatenate([features, rows])
    return sparse.vstack([features, sparse.csr_array(rows)], format="csr")


def compute_column_ranges(features: Features) -> np.ndarray:
    """Return each column's minimum and maximum, with shape (2, channels)."""
    if isinstance(features, np.ndarray):
        return np.stack([features.min(0), features.max(0)])
    columns = sparse.csc_array(features)
    return np.stack([columns.min(0).toarray().ravel(), columns.max(0).toarray().ravel()])


def _rescale_columns(features: Features, ranges: np.ndarray) -> Features:
    """Map each column's interval in `ranges` to [0, 1]. A constant column becomes 0."""
    low, high = ranges
    spans = np.where(high > low, high - low, 1)
    if isinstance(features, np.ndarray):
        return (features - low) / spans
    if low.any():
        return _rescale_columns(features.toarray(), ranges)
    values = features.data / spans[features.indices]
    return sparse.csr_array((values, features.indices, features.indptr), shape=features.shape)
