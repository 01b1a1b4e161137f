"""Sparse products with a fixed pattern and variable values, without an entries × width tensor."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ray_fair.nn.sparse import SparseMatrix, create_csr_tensor, multiply_csr

# Up to this width, gathering each column is faster than the sampled product.
_MAX_GATHERED_WIDTH = 2


class SparsityPattern:
    """The coordinates (rows[i], columns[i]) of the entries of a matrix of `shape`, sorted by row.

    For a batch the matrix is block-diagonal, and dense tensors of shape (runs, nodes, width) are
    flattened to (runs × nodes, width). No method synchronizes with the host.
    """

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = rows.long(), columns.long(), shape
        boundaries = torch.arange(shape[0] + 1, device=rows.device)
        index_dtype = torch.int32 if max(len(rows), *shape) < 2**31 - 1 else torch.int64
        self._csr_indices = (
            torch.searchsorted(self.rows, boundaries).to(index_dtype),
            columns.to(index_dtype),
        )

    @classmethod
    def from_matrix(cls, matrix: SparseMatrix) -> Self:
        """Return the pattern of `matrix`, with entries in the order of `matrix.values`."""
        rows = torch.repeat_interleave(matrix.row_starts.diff(), output_size=len(matrix.columns))
        return cls(rows, matrix.columns, matrix.shape)

    def multiply(self, values: Tensor, dense: Tensor) -> Tensor:
        """Return the matrix with entries `values` times `dense`, differentiable in both.

        Args:
            values: Shape (entries,).
            dense: Shape (columns, width), or (runs, columns per run, width).
        """
        if dense.ndim == 3:
            return self.multiply(values, dense.flatten(0, 1)).unflatten(0, (len(dense), -1))
        return _PatternProduct.apply(self, values, dense)

    def compute_dot_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left[rows[i]] · right[columns[i]]` for each entry, differentiable in both."""
        return _PatternDotProducts.apply(self, left.flatten(0, -2), right.flatten(0, -2))

    @cached_property
    def _transpose(self) -> tuple[SparsityPattern, Tensor]:
        """The transposed pattern, and for each of its entries the index in this pattern."""
        columns, order = self._csr_indices[1].sort(stable=True)
        rows = self.rows.index_select(0, order)
        return SparsityPattern(columns, rows, (self.shape[1], self.shape[0])), order

    def _multiply_dense(self, values: Tensor, dense: Tensor) -> Tensor:
        return multiply_csr(*self._csr_indices, values.contiguous(), dense)

    def _multiply_transposed(self, values: Tensor, dense: Tensor) -> Tensor:
        pattern, order = self._transpose
        return pattern._multiply_dense(values.index_select(0, order), dense)

    def _compute_sampled_product(self, left: Tensor, right: Tensor) -> Tensor:
        dot_products = left.new_zeros(len(self.rows))
        if left.shape[1] <= _MAX_GATHERED_WIDTH:
            for left_column, right_column in zip(
                left.T.contiguous(), right.T.contiguous(), strict=True
            ):
                dot_products.addcmul_(
                    left_column.index_select(0, self.rows),
                    right_column.index_select(0, self.columns),
                )
            return dot_products
        matrix = create_csr_tensor(*self._csr_indices, dot_products, self.shape)
        left, right = left.detach().contiguous(), right.detach().contiguous()
        return dot_products.copy_(
            torch.sparse.sampled_addmm(matrix, left, right.T, beta=0).values()
        )


def segment_softmax(scores: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Return the softmax of `scores` within each segment, with shape (entries,).

    Args:
        scores: Shape (entries,).
        segments: Each entry's segment index, with shape (entries,).
        segment_count: An exclusive upper bound of `segments`.
    """
    return _SegmentSoftmax.apply(scores, segments, segment_count)


def _broadcast_segment_sums(values: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Return, for each of `values`, the sum of its segment."""
    sums = values.new_zeros(segment_count).scatter_add_(0, segments, values)
    return sums.index_select(0, segments)


class _SegmentSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, segments: Tensor, segment_count: int) -> Tensor:
        maxima = scores.new_full((segment_count,), -torch.inf)
        maxima.scatter_reduce_(0, segments, scores, "amax")
        weights = (scores - maxima.index_select(0, segments)).exp_()
        weights /= _broadcast_segment_sums(weights, segments, segment_count)
        context.segment_count = segment_count
        context.save_for_backward(weights, segments)
        return weights

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, segments = context.saved_tensors
        weighted = gradient * weights
        sums = _broadcast_segment_sums(weighted, segments, context.segment_count)
        return weighted.addcmul_(weights, sums, value=-1), None, None


class _PatternProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        context.pattern = pattern
        context.save_for_backward(values, dense)
        return pattern._multiply_dense(values, dense)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        (values, dense), pattern = context.saved_tensors, context.pattern
        _, needs_values, needs_dense = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            None,
            pattern._compute_sampled_product(gradient, dense) if needs_values else None,
            pattern._multiply_transposed(values, gradient) if needs_dense else None,
        )


class _PatternDotProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        context.pattern = pattern
        context.save_for_backward(left, right)
        return pattern._compute_sampled_product(left, right)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        (left, right), pattern = context.saved_tensors, context.pattern
        return (
            None,
            pattern._multiply_dense(gradient, right),
            pattern._multiply_transposed(gradient, left),
        )
