"""The training graphs of a batch, whole or with some messages masked."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ray_fair.link.splits import LinkSplit, create_adjacency
from ray_fair.nn.backend import Backend
from ray_fair.nn.blocks import Block
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.sparse import map_distinct

type EmbeddingMatrix = np.ndarray | sparse.csr_array


class TrainingGraph(Block):
    """Each run's training edges, with self-loops and symmetric normalization.

    The runs are splits of one dataset, so they have equal node and edge counts.
    """

    mask: Tensor | None = None
    """For each entry of `edges`, whether it carries a message. None if all do."""

    def __init__(
        self,
        splits: Sequence[LinkSplit],
        features: Sequence[EmbeddingMatrix],
        sensitive: np.ndarray,
        backend: Backend,
    ) -> None:
        def create_nodes(adjacencies: Sequence[sparse.csr_array]) -> NodeSet:
            graphs = map_distinct(
                lambda adjacency, rows: GraphInput(adjacency, rows, sensitive, backend),
                adjacencies,
                features,
            )
            return NodeSet(graphs, [graph.all_nodes for graph in graphs])

        super().__init__(create_nodes(map_distinct(_normalize_adjacency, splits)))
        self.train_edges = [split.train_edges for split in splits]
        # Without the edges, runs on different splits share one copy of equal features.
        empty = sparse.csr_array((len(sensitive), len(sensitive)))
        self.features = ConstantFeatures(create_nodes([empty] * len(splits)))

    @property
    def unmasked(self) -> TrainingGraph:
        return self

    @cached_property
    def direction_entries(self) -> Tensor:
        """Each undirected edge's two indices into `edges`, with shape (runs, 2, edge count)."""
        lower = (self.edges.rows > self.edges.columns).nonzero()[:, 0]
        # The pattern is symmetric, so sorting by column maps each entry to its transpose.
        upper = self.edges.columns.argsort(stable=True)[lower]
        return torch.stack(
            [entries.view(len(self.train_edges), -1) for entries in (lower, upper)], 1
        )

    @cached_property
    def undirected_edges(self) -> SparsityPattern:
        """Each edge once, in the order of `direction_entries`."""
        edges, lower = self.edges, self.direction_entries[:, 0].flatten()
        return SparsityPattern(edges.rows[lower], edges.columns[lower], edges.shape)


class MaskedGraph(TrainingGraph):
    """`graph` with the directions where `is_kept` (runs, 2, edge count) is true, and self-loops.

    A dropped message stays in the pattern with weight 0, so that every shape is static.
    """

    def __init__(self, graph: TrainingGraph, is_kept: Tensor) -> None:
        self._graph = graph
        self.targets, self.sources, self.edges = graph.targets, graph.sources, graph.edges
        mask = torch.ones_like(self.edges.rows, dtype=torch.bool)
        self.mask = mask.scatter_(0, graph.direction_entries.flatten(), is_kept.flatten())

    @property
    def unmasked(self) -> TrainingGraph:
        return self._graph

    def aggregate(self, x: Any) -> Any:
        """Return the normalized adjacency matrix times the tensor `x`."""
        return self.edges.multiply(self._weights, x)

    @cached_property
    def _weights(self) -> Tensor:
        assert self.mask is not None
        rows, columns = self.edges.rows, self.edges.columns
        weights = self.mask.to(self.targets.backend.dtype)
        scales = weights.new_zeros(self.edges.shape[0]).scatter_add_(0, rows, weights).rsqrt_()
        return weights.mul_(scales.index_select(0, rows)).mul_(scales.index_select(0, columns))


def _normalize_adjacency(split: LinkSplit) -> sparse.csr_array:
    """Return D^-½ (A + I) D^-½."""
    matrix = create_adjacency(split.train_edges, split.node_count) + sparse.eye_array(
        split.node_count
    )
    degrees = np.diff(matrix.indptr)
    scales = degrees**-0.5
    matrix.data = scales.repeat(degrees) * scales[matrix.indices]
    return matrix
