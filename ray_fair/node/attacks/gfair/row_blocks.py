"""Computes `dropout(matrix) @ vector` in row blocks that fit in the CPU cache."""

import math
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ray_fair.nn.module import BatchedModule
from ray_fair.node.graph import Features

# Above this fraction of non-zeros, dense rows are faster to mask and multiply.
_MAX_SPARSE_DENSITY = 0.4
_VALUES_PER_BLOCK = 2**18


class RowBlocks:
    """A constant `matrix` in row blocks. Sparse blocks store and mask only their non-zeros."""

    def __init__(self, matrix: Features, dtype: np.dtype) -> None:
        row_count, column_count = matrix.shape
        is_dense = matrix.size > _MAX_SPARSE_DENSITY * row_count * column_count
        value_count = row_count * column_count if is_dense else max(1, matrix.size)
        rows_per_block = max(1, _VALUES_PER_BLOCK * row_count // value_count)
        self.blocks: list[Features] = []
        for start in range(0, row_count, rows_per_block):
            block = matrix[start : start + rows_per_block].astype(dtype)
            if is_dense:
                self.blocks.append(block if isinstance(block, np.ndarray) else block.toarray())
            else:
                assert not isinstance(block, np.ndarray)
                block.sort_indices()
                block.indices, block.indptr = sparse.safely_cast_index_arrays(block)
                self.blocks.append(block)
        self.masked_blocks = [block.copy() for block in self.blocks]
        """The blocks under the latest dropout mask."""


class DropoutProduct(BatchedModule):
    """`dropout(rows) @ vector` with dropout probability 0.5, for one run.

    Each call overwrites `rows.masked_blocks`, so its backward pass must precede the next call.
    """

    def forward(self, rows: RowBlocks, vector: Tensor) -> Tensor:
        """Multiply `rows` (nodes, features) by `vector` (features,). Return shape (nodes,)."""
        if not self.training:
            return _BlockProduct.apply(iter(rows.blocks), vector)
        bits = self.draw_bits([block.size for block in rows.blocks])
        arguments = zip(rows.blocks, bits, rows.masked_blocks, strict=True)
        return _BlockProduct.apply(starmap(_mask_block, arguments), 2 * vector)

    def draw_bits(self, bit_counts: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield an array of zeros and ones for each of `bit_counts`, from a single draw."""
        ends = np.cumsum([math.ceil(bit_count / 64) for bit_count in bit_counts]).tolist()
        (words,) = self.generators.draw_words(ends[-1:], ends[-1]).numpy()
        for block_words, bit_count in zip(np.split(words, ends[:-1]), bit_counts, strict=True):
            yield np.unpackbits(block_words.view(np.uint8), count=bit_count)


def _mask_block(block: Features, bits: np.ndarray, output: Features) -> Features:
    values, masked = (
        matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.data)
        for matrix in (block, output)
    )
    np.multiply(values, bits.reshape(values.shape), out=masked)
    return output


class _BlockProduct(torch.autograd.Function):
    """Uses SciPy, which unlike torch multiplies by a sparse transpose without building it."""

    @staticmethod
    def forward(context: Any, blocks: Iterator[Features], vector: Tensor) -> Tensor:
        """Multiply each block as soon as it is produced, while it is still in the cache."""
        values, context.blocks, products = vector.detach().numpy(), [], []
        for block in blocks:
            context.blocks.append(block)
            products.append(block @ values)
        return torch.from_numpy(np.concatenate(products))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        block_gradients = gradient.split([block.shape[0] for block in context.blocks])
        products = [
            block.T @ block_gradient.numpy()
            for block, block_gradient in zip(context.blocks, block_gradients, strict=True)
        ]
        return None, torch.from_numpy(np.sum(products, 0))
