"""G-FairAttack's fairness loss: the distance between the groups' kernel densities, on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# The number of points in [0, 1) at which the densities are compared.
_GRID_SIZE = 10_000
# The kernel's bandwidth, in grid points.
_BANDWIDTH = 1_000


def compute_density_gap(probabilities: Tensor, group_weights: np.ndarray) -> Tensor:
    """Return the differentiable `DensityGap` of `probabilities` (nodes,). NaN is treated as 0."""
    return _DensityGapFunction.apply(probabilities, group_weights)


class DensityGap:
    """The mean absolute difference of two kernel densities, without a (grid, nodes) matrix.

    The kernel is a polynomial on its support, so sliding-window sums of moments determine it.

    Args:
        probabilities: Values in [0, 1], with shape (nodes,).
        group_weights: The weight of each node: 1/n₀ in group 0, −1/n₁ in group 1, and otherwise 0.
    """

    def __init__(self, probabilities: np.ndarray, group_weights: np.ndarray) -> None:
        self._group_weights = group_weights
        self._bins = (probabilities * _GRID_SIZE).astype(np.intp)
        # Positions and grid points are measured in units of the bandwidth.
        self._positions = positions = probabilities * (_GRID_SIZE / _BANDWIDTH)
        self._grid = grid = np.arange(_GRID_SIZE) / _BANDWIDTH
        moment0, moment1, moment2 = (
            _sum_windows(np.bincount(self._bins, weights, _GRID_SIZE + 1), _BANDWIDTH)[:-1]
            for weights in (
                group_weights,
                group_weights * positions,
                group_weights * positions * positions,
            )
        )
        self._density_differences = (
            0.75
            * _GRID_SIZE
            / _BANDWIDTH
            * (moment0 * (1 - grid * grid) + 2 * grid * moment1 - moment2)
        )

    def compute_value(self) -> float:
        return float(np.abs(self._density_differences).mean())

    def compute_gradient(self) -> np.ndarray:
        """Return the gradient with respect to the probabilities, with shape (nodes,).

        As in the authors' code, the kernel's derivative is taken to be −1.5u(1 − u²).
        """
        powers = np.sign(self._density_differences) * np.vander(self._grid, 4, increasing=True).T
        moment0, moment1, moment2, moment3 = (
            _sum_windows(np.append(power, 0), _BANDWIDTH - 1) for power in powers
        )
        polynomial_values = moment0[self._bins]
        for coefficient in (-3 * moment1, 3 * moment2 - moment0, moment1 - moment3):
            polynomial_values = polynomial_values * self._positions + coefficient[self._bins]
        return 1.5 * _GRID_SIZE / _BANDWIDTH**2 * self._group_weights * polynomial_values


def _sum_windows(values: np.ndarray, offset: int) -> np.ndarray:
    """For each index i, sum `values` over a window of two bandwidths that starts at i − offset."""
    cumulative = np.cumsum(np.concatenate([np.zeros(offset + 1), values, np.zeros(2 * _BANDWIDTH)]))
    return cumulative[2 * _BANDWIDTH :][: len(values)] - cumulative[: len(values)]


class _DensityGapFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, probabilities: Tensor, group_weights: np.ndarray) -> Tensor:
        context.gap = DensityGap(probabilities.nan_to_num().double().numpy(), group_weights)
        return probabilities.new_tensor(context.gap.compute_value())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(context.gap.compute_gradient()).to(gradient.dtype) * gradient, None
