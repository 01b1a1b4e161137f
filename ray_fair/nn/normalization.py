"""Normalization over channels, over nodes, and by a matrix's spectral norm."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from ray_fair.nn.matmul import sum_outer_products
from ray_fair.nn.module import BatchedModule

# Avoids a division by zero when a constant channel is rescaled.
MIN_VARIANCE = 1e-12
# Each iteration takes a fourth power, so eigenvalue ratios are raised to the power 4**12.
_POWER_ITERATION_COUNT = 12


class LayerNorm(BatchedModule):
    """`torch.nn.LayerNorm` over the channels, with a separate weight and bias for each run."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channel_count))
        self.bias = nn.Parameter(torch.zeros(channel_count))

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`, which has shape (runs, nodes, channels)."""
        return torch.addcmul(self.bias[:, None], layer_norm(x, x.shape[-1:]), self.weight[:, None])


def compute_channel_deviations(x: Tensor, weights: Tensor) -> Tensor:
    """Return each channel's standard deviation over the nodes, with shape (runs, 1, channels).

    Args:
        x: Shape (runs, nodes, channels).
        weights: Shape (runs, nodes). Each row sums to 1.
    """
    return _Variance.apply(x, weights[..., None]).clamp(min=MIN_VARIANCE).sqrt()


def compute_spectral_norm(matrices: Tensor) -> Tensor:
    """Return the differentiable largest singular values of `matrices` (runs, rows, columns).

    An SVD would synchronize with the host, so the Gram matrix is raised to a high power instead,
    which converges to the projection onto its leading eigenvector.
    """
    gram = matrices.mT @ matrices
    projection = gram.detach()
    for _ in range(_POWER_ITERATION_COUNT):
        projection = torch.matrix_power(_divide_by_trace(projection), 4)
    return (gram * _divide_by_trace(projection)).sum((1, 2)).sqrt()


def _divide_by_trace(matrices: Tensor) -> Tensor:
    return matrices / matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]


class _Variance(torch.autograd.Function):
    """The weighted variance. Its backward pass makes one pass over memory; autograd's makes six."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor) -> Tensor:
        centered = x - sum_outer_products(weights, x)
        weighted = centered * weights
        context.save_for_backward(weighted)
        return centered.mul_(weighted).sum(1, keepdim=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weighted,) = context.saved_tensors
        return weighted * (2 * gradient), None
