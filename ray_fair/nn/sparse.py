"""Products of a constant sparse matrix with dense tensors."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def map_distinct[T](function: Callable[..., T], *sequences: Sequence[Any]) -> list[T]:
    """Map `function` over `sequences`, calling it once per distinct tuple of object identities."""
    results: dict[tuple[int, ...], T] = {}
    keys = [tuple(map(id, arguments)) for arguments in zip(*sequences, strict=True)]
    for key, *arguments in zip(keys, *sequences, strict=True):
        if key not in results:
            results[key] = function(*arguments)
    return [results[key] for key in keys]


def create_csr_tensor(
    row_starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Return a sparse CSR tensor without checking its invariants, which would synchronize."""
    return torch.sparse_csr_tensor(row_starts, columns, values, shape, check_invariants=False)


def multiply_csr(row_starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """Return the product of a CSR matrix with `dense` (columns, width), without gradients.

    A GPU uses cuSPARSE. On a CPU, a weighted embedding bag is up to three times as fast as torch's
    CSR product, except for a single column.
    """
    values, dense = values.detach(), dense.detach().contiguous()
    if not len(values):
        return dense.new_zeros(len(row_starts) - 1, dense.shape[1])
    if dense.is_cpu and dense.shape[1] > 1:
        return embedding_bag(
            columns,
            dense,
            row_starts,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )
    matrix = create_csr_tensor(row_starts, columns, values, (len(row_starts) - 1, len(dense)))
    if dense.shape[1] == 1:
        return torch.mv(matrix, dense[:, 0]).unsqueeze_(1)
    return matrix @ dense


class SparseMatrix:
    """A constant sparse matrix. `matrix @ dense` is differentiable in `dense`.

    `dense` has shape (runs, columns per block, width) or (columns, width). Another row count raises
    `ValueError`. The backward pass uses a cached transpose.

    Args:
        blocks: One SciPy matrix, or one per run to form a block-diagonal matrix.
        device: The device of the tensors.
        dtype: The dtype of the values.
        block_shape: The shape that each block is padded to. By default, the smallest that fits all.
    """

    def __init__(
        self,
        blocks: sparse.sparray | Sequence[sparse.sparray],
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        block_shape: tuple[int, int] | None = None,
    ) -> None:
        self._blocks = map_distinct(
            sparse.csr_array, blocks if isinstance(blocks, Sequence) else [blocks]
        )
        self.block_shape = row_count, column_count = block_shape or (
            max(block.shape[0] for block in self._blocks),
            max(block.shape[1] for block in self._blocks),
        )
        self.shape = len(self._blocks) * row_count, len(self._blocks) * column_count
        offsets = np.cumsum([0, *(block.nnz for block in self._blocks)]).tolist()
        fits_int32 = max(offsets[-1], *self.shape) < np.iinfo(np.int32).max
        index_dtype = torch.int32 if fits_int32 else torch.int64

        def copy_to_device(block: sparse.csr_array) -> tuple[Tensor, Tensor, Tensor]:
            row_ends = np.pad(block.indptr, (0, row_count - block.shape[0]), "edge")[1:]
            return (
                torch.tensor(row_ends, dtype=index_dtype, device=device),
                torch.tensor(block.indices, dtype=index_dtype, device=device),
                torch.tensor(block.data, dtype=dtype, device=device),
            )

        ends, columns, values = zip(*map_distinct(copy_to_device, self._blocks), strict=True)
        shifted_ends = [
            block_ends + offset for block_ends, offset in zip(ends, offsets, strict=False)
        ]
        self.row_starts = torch.cat([ends[0].new_zeros(1), *shifted_ends])
        self.columns = torch.cat(
            [indices + run * column_count for run, indices in enumerate(columns)]
        )
        self.values = torch.cat(values)

    @cached_property
    def T(self) -> SparseMatrix:
        transposed = map_distinct(lambda block: block.T, self._blocks)
        row_count, column_count = self.block_shape
        return SparseMatrix(
            transposed, self.values.device, self.values.dtype, (column_count, row_count)
        )

    def to_dense(self) -> Tensor:
        return create_csr_tensor(self.row_starts, self.columns, self.values, self.shape).to_dense()

    def __matmul__(self, dense: Tensor) -> Tensor:
        if dense.ndim == 3:
            return (self @ dense.flatten(0, 1)).unflatten(0, (len(dense), -1))
        if len(dense) != self.shape[1]:
            raise ValueError(
                f"Cannot multiply a sparse matrix of shape {self.shape} "
                f"by a tensor of shape {tuple(dense.shape)}."
            )
        if dense.requires_grad and torch.is_grad_enabled():
            return _SparseProduct.apply(self, dense)
        return multiply_csr(self.row_starts, self.columns, self.values, dense)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: SparseMatrix, dense: Tensor) -> Tensor:
        context.matrix = matrix
        return matrix @ dense

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.matrix.T @ gradient
