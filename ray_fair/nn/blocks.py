"""The receptive field of a set of nodes, as one bipartite graph per layer."""

from functools import cached_property
from typing import NamedTuple, overload

import numpy as np
from scipy import sparse
from torch import Tensor

from ray_fair.nn.cache import ConstantCache
from ray_fair.nn.features import ConstantFeatures, select_columns
from ray_fair.nn.nodes import GraphInput, NodeSet, select_rows
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.sparse import SparseMatrix, map_distinct

# A receptive field with more than this fraction of the nodes is extended to the whole graph, so
# that consecutive layers can share one block.
_MAX_SUBGRAPH_FRACTION = 0.9


class Block(ConstantCache):
    """The bipartite message-passing graph of one layer.

    Attributes:
        targets: The nodes whose outputs the layer computes.
        sources: The nodes whose inputs the layer reads: at least `targets` and their neighbours.
    """

    def __init__(self, targets: NodeSet) -> None:
        self.targets, graphs = targets, targets.graphs
        self._adjacency_rows = map_distinct(GraphInput.slice_adjacency, graphs, targets.indices)
        sources = map_distinct(_find_sources, graphs, targets.indices, self._adjacency_rows)
        pairs = zip(sources, targets.indices, strict=True)
        sources_equal_targets = all(source is target for source, target in pairs)
        self.sources = targets if sources_equal_targets else NodeSet(graphs, sources)

    @overload
    def aggregate(self, x: Tensor) -> Tensor: ...
    @overload
    def aggregate(self, x: ConstantFeatures) -> ConstantFeatures: ...
    def aggregate(self, x: Tensor | ConstantFeatures) -> Tensor | ConstantFeatures:
        """Return `adjacency @ x`, from shape (runs, sources, width) to (runs, targets, width).

        The result for `ConstantFeatures` is cached.
        """
        if isinstance(x, Tensor):
            return self.adjacency @ x
        return self.compute_once(_aggregate_constant_features, x)

    @overload
    def select_targets(self, x: Tensor) -> Tensor: ...
    @overload
    def select_targets(self, x: ConstantFeatures) -> ConstantFeatures: ...
    def select_targets(self, x: Tensor | ConstantFeatures) -> Tensor | ConstantFeatures:
        """Return the targets' rows of `x`, which has shape (runs, sources, ...)."""
        if self.sources is self.targets:
            return x
        if isinstance(x, Tensor):
            return select_rows(x, self._flat_target_indices)
        return self.compute_once(_select_constant_features, x)

    @cached_property
    def adjacency(self) -> SparseMatrix:
        """The block-diagonal matrix of edge weights, with one targets × sources block per run."""
        backend, shape = self.targets.backend, (self.targets.size, self.sources.size)
        return SparseMatrix(self._adjacency_matrices, backend.device, backend.dtype, shape)

    @cached_property
    def edges(self) -> SparsityPattern:
        """The edges of all runs. Rows index the flattened targets, and columns the sources."""
        return SparsityPattern.from_matrix(self.adjacency)

    @cached_property
    def row_sums(self) -> Tensor:
        """The sum of each target's edge weights, with shape (runs, targets)."""
        return self.targets.pad(map_distinct(lambda rows: rows.sum(axis=1), self._adjacency_rows))

    @cached_property
    def _adjacency_matrices(self) -> list[sparse.csr_array]:
        return map_distinct(select_columns, self._adjacency_rows, self.sources.indices)

    @cached_property
    def _target_indices(self) -> list[np.ndarray]:
        return map_distinct(np.searchsorted, self.sources.indices, self.targets.indices)

    @cached_property
    def _flat_target_indices(self) -> Tensor:
        return self.targets.get_flat_indices(self._target_indices, self.sources)


class ModelInput(NamedTuple):
    """The arguments of a model's `forward`."""

    x: ConstantFeatures
    """The input features of the first block's sources."""
    blocks: list[Block]
    """One block per layer, in order. Each block's targets are the next block's sources."""


def build_input(nodes: NodeSet, hop_count: int) -> ModelInput:
    """Return the input with which `hop_count` message-passing layers compute `nodes`' outputs."""
    blocks: list[Block] = []
    for _ in range(hop_count):
        blocks.append(blocks[-1] if blocks and blocks[-1].targets is nodes else Block(nodes))
        nodes = blocks[-1].sources
    return ModelInput(ConstantFeatures(nodes), blocks[::-1])


def _find_sources(graph: GraphInput, targets: np.ndarray, rows: sparse.csr_array) -> np.ndarray:
    if targets is graph.all_nodes:
        return targets
    is_source = np.zeros(len(graph.all_nodes), bool)
    is_source[rows.indices] = is_source[targets] = True
    return (
        graph.all_nodes if is_source.mean() > _MAX_SUBGRAPH_FRACTION else np.flatnonzero(is_source)
    )


def _aggregate_constant_features(block: Block, x: ConstantFeatures) -> ConstantFeatures:
    if x.factors is None:
        return ConstantFeatures(
            block.targets, map_distinct(lambda rows: (rows,), block._adjacency_rows)
        )
    factors = map_distinct(
        lambda outer, inner: (outer, *inner), block._adjacency_matrices, x.factors
    )
    return ConstantFeatures(block.targets, factors)


def _select_constant_features(block: Block, x: ConstantFeatures) -> ConstantFeatures:
    if x.factors is None:
        return ConstantFeatures(block.targets)
    factors = map_distinct(
        lambda rows, inner: (inner[0][rows], *inner[1:]), block._target_indices, x.factors
    )
    return ConstantFeatures(block.targets, factors)
