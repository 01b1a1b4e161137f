"""Input features and their products with adjacency matrices, which are constant in training."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from ray_fair.nn.matmul import MAX_NARROW_WIDTH, matmul
from ray_fair.nn.nodes import GraphInput, NodeSet, to_dense_tensor
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.sparse import SparseMatrix, map_distinct

# Multiplying one stored non-zero takes about as long as multiplying this many dense entries.
_NONZERO_COST_ON_CPU, _NONZERO_COST_ON_GPU = 7, 25
# Below this density, only the selected rows of a feature matrix are converted to dense.
_MIN_DENSIFIED_DENSITY = 1 / 30
# The last two factors are multiplied out only if the upper bound on the non-zeros of their product
# is below this multiple of the non-zeros of all factors.
_MAX_MERGED_NONZERO_RATIO = 3
# GPU products are faster when each row starts at a multiple of 16 bytes.
_COLUMN_MULTIPLE = 4

type Factors = tuple[sparse.csr_array, ...]
"""Sparse matrices that represent their product, from left to right."""


class Projectable(Protocol):
    """A matrix of shape (runs, nodes, channels) that supports only multiplication by weights."""

    def project(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `self @ weight + bias`, for shapes (runs, channels, width) and (runs, width)."""


class ConstantFeatures:
    """A constant matrix of shape (runs, nodes, channels), derived from the input features.

    The matrix is stored as dense rows or as sparse factors, whichever is faster to multiply.
    Adjacent runs with the same matrix form a group, which shares one copy and one matrix product.

    Args:
        nodes: The nodes that the rows belong to.
        factors: If given, run `r` has the product of `factors[r]` and its graph's feature matrix.
            By default, each run has the feature rows of `nodes`.
    """

    def __init__(self, nodes: NodeSet, factors: Sequence[Factors] | None = None) -> None:
        self.nodes, self.factors = nodes, factors
        self.channel_count = nodes.graphs[0].features.shape[1]
        self._factors = factors or map_distinct(
            _create_selection_matrix, nodes.graphs, nodes.indices
        )
        object_ids = zip(map(id, nodes.graphs), map(id, self._factors), strict=True)
        self._group_size = math.gcd(*(len(list(runs)) for _, runs in groupby(object_ids)))

    def project(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `self @ weight + bias`, with shape (runs, nodes, width).

        Args:
            weight: Shape (runs, channels, width).
            bias: Shape (runs, width).
        """
        width = weight.shape[-1]
        if self._sparse_factors:
            product = self._concatenate_group_weights(weight)
            for factor in reversed(self._sparse_factors):
                product = factor @ product
            if bias is not None:
                product = product + self._concatenate_group_weights(bias[:, None])
        else:
            # The dense rows have a column of ones, which adds the bias inside the product.
            if bias is not None:
                weight = torch.cat([weight, bias[:, None]], 1)
            weight = pad(weight, (0, 0, 0, self._dense_rows.shape[-1] - weight.shape[1]))
            transposed = width <= MAX_NARROW_WIDTH
            product = matmul(
                self._dense_rows, self._concatenate_group_weights(weight), transposed=transposed
            )
        if self._group_size == 1:
            return product
        return product.unflatten(2, (-1, width)).transpose(1, 2).flatten(0, 1)

    @property
    def is_factored(self) -> bool:
        """Whether `project` multiplies by sparse factors rather than by dense rows."""
        return bool(self._sparse_factors)

    @cached_property
    def entries(self) -> Tensor | SparseEntries:
        """The values that dropout masks, per run: sparse if the graph's features are sparse."""
        nodes = self.nodes
        if isinstance(nodes.graphs[0].features, np.ndarray):
            return self.dense
        return SparseEntries(map_distinct(_multiply_sparse, nodes.graphs, self._factors), nodes)

    @cached_property
    def dense(self) -> Tensor:
        """The matrix as a read-only tensor of shape (runs, nodes, channels)."""
        return self._build_dense_tensor(self.nodes.graphs, self._factors, self.channel_count)

    def _concatenate_group_weights(self, weight: Tensor) -> Tensor:
        """Reshape `weight` from (runs, rows, width) to (groups, rows, group size × width)."""
        if self._group_size == 1:
            return weight
        return weight.mT.reshape(len(weight) // self._group_size, -1, weight.shape[1]).mT

    @cached_property
    def _sparse_factors(self) -> list[SparseMatrix]:
        """The block-diagonal factors of all groups, or an empty list if dense rows are faster."""
        nodes, backend = self.nodes, self.nodes.backend
        graphs = nodes.graphs[:: self._group_size]
        if any(isinstance(graph.features, np.ndarray) for graph in graphs):
            return []
        factor_lists = map_distinct(
            _drop_unused_features, graphs, self._factors[:: self._group_size]
        )
        nonzero_cost = _NONZERO_COST_ON_CPU if backend.device == "cpu" else _NONZERO_COST_ON_GPU
        dense_entry_count = len(graphs) * nodes.size * self.channel_count
        if nonzero_cost * _count_nonzeros(factor_lists) >= dense_entry_count:
            return []
        max_product_nonzero_count = max(map(_compute_max_product_nonzeros, factor_lists))
        max_merged_nonzero_count = max_product_nonzero_count * len(factor_lists)
        if max_merged_nonzero_count < _MAX_MERGED_NONZERO_RATIO * _count_nonzeros(factor_lists):
            merged = map_distinct(_merge_last_factors, factor_lists)
            factor_lists = min(factor_lists, merged, key=_count_nonzeros)
        matrices, row_count = [], nodes.size
        for blocks in zip(*factor_lists, strict=True):
            shape = row_count, max(1, *(block.shape[1] for block in blocks))
            matrices.append(SparseMatrix(blocks, backend.device, backend.dtype, shape))
            row_count = shape[1]
        return matrices

    @cached_property
    def _dense_rows(self) -> Tensor:
        group_size, width = self._group_size, self.channel_count + 1
        rows = self._build_dense_tensor(
            self.nodes.graphs[::group_size],
            self._factors[::group_size],
            width + -width % _COLUMN_MULTIPLE,
        )
        rows[..., self.channel_count] = 1
        return rows

    def _build_dense_tensor(
        self, graphs: Sequence[GraphInput], factors: Sequence[Factors], width: int
    ) -> Tensor:
        backend = self.nodes.backend
        shape = len(graphs), self.nodes.size, width
        rows = torch.zeros(shape, dtype=backend.dtype, device=backend.device)
        for run, product in enumerate(map_distinct(_multiply_dense, graphs, factors)):
            rows[run, : len(product), : self.channel_count] = product
        return rows


class SparseEntries:
    """One sparse matrix per run, split into a shared `pattern` and maskable `values`."""

    def __init__(self, matrices: Sequence[sparse.csr_array], nodes: NodeSet) -> None:
        backend, shape = nodes.backend, (nodes.size, matrices[0].shape[1])
        matrix = SparseMatrix(matrices, backend.device, backend.dtype, shape)
        self.pattern, self.values = SparsityPattern.from_matrix(matrix), matrix.values
        self.nonzero_counts = [block.nnz for block in matrices]


class MaskedFeatures:
    """Sparse features after dropout: `entries` with each stored value multiplied by `mask`."""

    def __init__(self, entries: SparseEntries, mask: Tensor) -> None:
        self._pattern, self._values = entries.pattern, entries.values * mask

    def project(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `self @ weight + bias`, for shapes (runs, channels, width) and (runs, width)."""
        product = self._pattern.multiply(self._values, weight)
        return product if bias is None else product + bias[:, None]


def _create_selection_matrix(graph: GraphInput, nodes: np.ndarray) -> Factors:
    """Return the rows `nodes` of the identity matrix."""
    entries = np.ones(len(nodes)), nodes, np.arange(len(nodes) + 1)
    return (sparse.csr_array(entries, shape=(len(nodes), len(graph.all_nodes))),)


def select_columns(matrix: sparse.csr_array, columns: np.ndarray) -> sparse.csr_array:
    """Return `matrix[:, columns]`, for ascending `columns` that include every non-empty column."""
    if len(columns) == matrix.shape[1]:
        return matrix
    new_indices = np.zeros(matrix.shape[1], matrix.indices.dtype)
    new_indices[columns] = np.arange(len(columns))
    entries = matrix.data, new_indices[matrix.indices], matrix.indptr
    return sparse.csr_array(entries, shape=(matrix.shape[0], len(columns)))


def _drop_unused_features(graph: GraphInput, factors: Factors) -> Factors:
    """Return `factors` without empty last columns, followed by the matching feature rows."""
    *outer, inner = factors
    used_rows = np.flatnonzero(np.bincount(inner.indices, minlength=inner.shape[1]))
    return *outer, select_columns(inner, used_rows), graph.features[used_rows]


def _count_nonzeros(factor_lists: Sequence[Factors]) -> int:
    return sum(factor.nnz for factors in factor_lists for factor in factors)


def _compute_max_product_nonzeros(factors: Factors) -> int:
    """Return an upper bound on the non-zeros in the product of the last two `factors`."""
    return int(np.diff(factors[-1].indptr)[factors[-2].indices].sum())


def _merge_last_factors(factors: Factors) -> Factors:
    return *factors[:-2], (factors[-2] @ factors[-1]).sorted_indices()


def _multiply_sparse(graph: GraphInput, factors: Factors) -> sparse.csr_array:
    product = reduce(
        lambda right, left: left @ right, reversed(factors), sparse.csr_array(graph.features)
    )
    return product.sorted_indices()


def _multiply_dense(graph: GraphInput, factors: Factors) -> Tensor:
    features, backend = graph.features, graph.backend
    min_nonzero_count = _MIN_DENSIFIED_DENSITY * math.prod(features.shape)
    if sparse.issparse(features) and features.size < min_nonzero_count:
        return to_dense_tensor(_multiply_sparse(graph, factors), backend)
    product = graph.dense_features
    for factor in reversed(factors):
        product = backend.to_sparse_matrix(factor) @ product
    return product
