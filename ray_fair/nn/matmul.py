"""Batched dense matrix products, optimized for matrices with many rows and few columns."""

import math
from typing import Any

import torch
from torch import Tensor

MAX_NARROW_WIDTH = 16
"""A product up to this width is several times faster in MKL when it is computed transposed."""
ROW_MULTIPLE = 64
"""Large node sets are padded to a multiple of this, so that their rows split into equal chunks."""

_MIN_CHUNK_ROWS = 256
_GPU_TILE_SIZE = 128
_GPU_TILE_COUNT = 1024


def matmul(left: Tensor, right: Tensor, *, transposed: bool | None = None) -> Tensor:
    """Return `left @ right`, with shape (runs, rows, width).

    Args:
        left: Shape (runs, rows, inner).
        right: Shape (runs, inner, width).
        transposed: Whether to compute the transposed product, which gives a column-major result.
            The default is `width <= MAX_NARROW_WIDTH`.
    """
    if transposed is None:
        transposed = right.shape[-1] <= MAX_NARROW_WIDTH
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return _Matmul.apply(left, right, transposed)
    return _multiply_matrices(left, right, transposed)


def sum_outer_products(left: Tensor, right: Tensor, chunk_count: int | None = None) -> Tensor:
    """Return `left.mT @ right`, with shape (runs, left width, right width).

    A batched GPU product launches one thread block per output tile, so a small result would occupy
    few multiprocessors. The rows are therefore split into chunks, whose products are summed.

    Args:
        left: Shape (runs, rows, left width).
        right: Shape (runs, rows, right width).
        chunk_count: A divisor of the row count. The default depends on the device and shapes.
    """
    chunk_count = chunk_count or _choose_chunk_count(left, right)
    if chunk_count == 1:
        return torch.bmm(left.mT, right)
    left, right = (
        matrix.reshape(len(matrix) * chunk_count, -1, matrix.shape[-1]) for matrix in (left, right)
    )
    return torch.bmm(left.mT, right).unflatten(0, (-1, chunk_count)).sum(1)


def _choose_chunk_count(left: Tensor, right: Tensor) -> int:
    if left.is_cpu:
        return 1
    run_count, row_count, _ = left.shape
    tile_count = run_count * math.prod(
        math.ceil(matrix.shape[-1] / _GPU_TILE_SIZE) for matrix in (left, right)
    )
    chunk_count = math.gcd(row_count, ROW_MULTIPLE)
    while chunk_count > 1 and (
        row_count < chunk_count * _MIN_CHUNK_ROWS or tile_count * chunk_count > _GPU_TILE_COUNT
    ):
        chunk_count //= 2
    return chunk_count


def _multiply_matrices(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
    if left.shape[-1] == 1:
        return left * right
    if transposed:
        return torch.bmm(right.mT.contiguous(), left.mT).mT
    return torch.bmm(left, right)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        context.save_for_backward(left, right)
        context.transposed = transposed
        return _multiply_matrices(left, right, transposed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        left, right = context.saved_tensors
        left_gradient = right_gradient = None
        if context.needs_input_grad[0]:
            left_gradient = _multiply_matrices(gradient, right.mT, transposed=False)
        if context.needs_input_grad[1]:
            if context.transposed:
                right_gradient = sum_outer_products(gradient, left).mT
            else:
                right_gradient = sum_outer_products(left, gradient)
        return left_gradient, right_gradient, None
