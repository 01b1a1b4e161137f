"""A two-layer perceptron on constant features.

On a CPU, large dense feature matrices are partitioned into blocks of rows with similar directions.
Most hidden units then have one sign on a whole block, where the ReLU is zero or the identity and
their activations need not be computed. The result is exact. The speedup is largest when a few
unscaled columns dominate, as on Pokec.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap
from ray_fair.nn.matmul import matmul
from ray_fair.nn.module import BatchedModule

_MIN_PARTITIONED_ROWS = 4096
_MAX_BLOCK_ROWS = 1024
_COMPONENT_COUNT = 4
_COVARIANCE_SAMPLE_ROWS = 2048


class _RowBlock(NamedTuple):
    """A block of feature rows, with a last column of ones, factored into `norms` × `directions`."""

    indices: Tensor
    norms: Tensor
    directions: Tensor
    transposed_directions: Tensor
    """A contiguous copy, with which MKL's product is faster."""


class _Partition(NamedTuple):
    """The row blocks of one run."""

    blocks: list[_RowBlock]
    centers: Tensor
    """The mean of each block's directions."""
    radii: Tensor
    """The largest distance of a direction from its block's center."""


class Perceptron(BatchedModule):
    """Computes `relu(input_map(x)) @ output_weight`, with no parameters of its own.

    Attributes:
        previous_weights: The weights and bias of `input_map` in the last call on the tracked
            features, with shape (runs, units, channels + 1).
        bounds: Lower and upper bounds of (direction − center) · weights over each block, with shape
            (runs, 2, blocks, units).
    """

    previous_weights: Tensor
    bounds: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._tracked_features: ConstantFeatures | None = None
        self._partitions: list[_Partition] = []

    def track_signs(self, x: ConstantFeatures, unit_count: int) -> None:
        """Partition `x` for repeated calls with slowly changing weights and `unit_count` units.

        This method does nothing on a GPU, or if `x` is small or sparse. Call `track_signs` before
        constructing the `Trainer`, so that checkpoints include `bounds`.
        """
        backend = x.nodes.backend
        if backend.device != "cpu" or x.nodes.size < _MIN_PARTITIONED_ROWS or x.is_factored:
            return
        pairs = zip(x.dense, x.nodes.counts, strict=True)
        self._tracked_features = x
        self._partitions = [
            _partition_rows(pad(rows[:row_count], (0, 1), value=1.0)) for rows, row_count in pairs
        ]
        run_count, block_count = (
            len(x.dense),
            max(len(partition.blocks) for partition in self._partitions),
        )
        zeros = x.dense.new_zeros
        self.previous_weights = nn.Buffer(zeros(run_count, unit_count, x.channel_count + 1))
        self.bounds = nn.Buffer(zeros(run_count, 2, block_count, unit_count))

    def forward(self, x: ConstantFeatures, input_map: LinearMap, output_weight: Tensor) -> Tensor:
        """Return the output, with shape (runs, nodes, outputs).

        Args:
            x: Shape (runs, nodes, channels).
            input_map: The map from the channels to the hidden units.
            output_weight: Shape (runs, units, outputs).
        """
        if x is not self._tracked_features:
            return matmul(input_map(x).relu(), output_weight)
        if input_map.bias is None:
            weights = pad(input_map.weight.mT, (0, 1)).contiguous()
        else:
            weights = torch.cat([input_map.weight.mT, input_map.bias[..., None]], 2)
        self._widen_bounds(weights.detach())
        run_arguments = zip(self._partitions, self.bounds, weights, output_weight, strict=True)
        return torch.stack(
            [_BlockedPerceptron.apply(*arguments, x.nodes.size) for arguments in run_arguments]
        )

    def _widen_bounds(self, weights: Tensor) -> None:
        """Widen `bounds` by radius × ‖weights − previous_weights‖, the Cauchy-Schwarz bound."""
        distances = (weights - self.previous_weights).norm(dim=2)
        for partition, bounds, distance in zip(
            self._partitions, self.bounds, distances, strict=True
        ):
            lower, upper = bounds[:, : len(partition.blocks)]
            lower.addr_(partition.radii, distance, alpha=-1)
            upper.addr_(partition.radii, distance)
        self.previous_weights.copy_(weights)


def _partition_rows(rows: Tensor) -> _Partition:
    """Partition `rows` by a k-d tree on their directions' principal components and residual."""
    if not len(rows):
        return _Partition([], rows, rows[:, 0])
    norms = rows.norm(dim=1)
    directions = rows / norms[:, None]
    sample = directions[:: max(1, len(rows) // _COVARIANCE_SAMPLE_ROWS)]
    basis = torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -_COMPONENT_COUNT:]
    components = directions @ basis
    residuals = (1 - components.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    coordinates = torch.cat([components, residuals], 1)

    def split_block(indices: Tensor) -> list[Tensor]:
        if len(indices) <= _MAX_BLOCK_ROWS:
            return [indices]
        values = coordinates[indices]
        ordered = indices[values[:, values.var(0).argmax()].argsort(stable=True)]
        return [block for half in ordered.chunk(2) for block in split_block(half)]

    blocks = []
    for indices in split_block(torch.arange(len(rows))):
        block_directions = directions[indices]
        blocks.append(
            _RowBlock(indices, norms[indices], block_directions, block_directions.T.contiguous())
        )
    centers = torch.stack([block.directions.mean(0) for block in blocks])
    pairs = zip(blocks, centers, strict=True)
    radii = torch.stack([(block.directions - center).norm(dim=1).max() for block, center in pairs])
    return _Partition(blocks, centers, radii)


def _has_both_signs(minima: Tensor, maxima: Tensor) -> Tensor:
    """Return whether each interval has both signs, or True for a NaN bound, so NaN propagates."""
    return ~((minima > 0) | (maxima <= 0))


class _BlockedPerceptron(torch.autograd.Function):
    """The perceptron of one run. `input_weight` and `output_weight` have a row per hidden unit.

    The forward pass computes a unit on a block only if `bounds` do not determine its sign, and then
    tightens them. The backward pass reads only the units that have both signs in a block, whereas
    autograd would differentiate all computed units.
    """

    @staticmethod
    def forward(
        context: Any,
        partition: _Partition,
        bounds: Tensor,
        input_weight: Tensor,
        output_weight: Tensor,
        row_count: int,
    ) -> Tensor:
        center_values = partition.centers @ input_weight.T
        minima, maxima = extrema = bounds[:, : len(center_values)] + center_values
        is_undetermined = _has_both_signs(minima, maxima)
        output = input_weight.new_zeros(row_count, output_weight.shape[1])
        context.blocks = []
        for index, block in enumerate(partition.blocks):
            units = is_undetermined[index].nonzero()[:, 0]
            hidden = input_weight.index_select(0, units) @ block.transposed_directions
            minimum, maximum = hidden.amin(1), hidden.amax(1)
            minima[index].index_copy_(0, units, minimum)
            maxima[index].index_copy_(0, units, maximum)
            mixed_indices = _has_both_signs(minimum, maximum).nonzero()[:, 0]
            units, hidden = (
                units.index_select(0, mixed_indices),
                hidden.index_select(0, mixed_indices).relu_(),
            )
            linear_units = (minima[index] > 0).nonzero()[:, 0]
            linear_input_weight = input_weight.index_select(0, linear_units)
            linear_term = output_weight.index_select(0, linear_units).T @ linear_input_weight
            product = output_weight.index_select(0, units).T @ hidden
            product.addmm_(linear_term, block.transposed_directions).mul_(block.norms)
            output.index_copy_(0, block.indices, product.T)
            context.blocks.append((block, linear_units, units, hidden))
        bounds[:, : len(center_values)] = extrema - center_values
        context.save_for_backward(input_weight, output_weight)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor, None]:
        input_weight, output_weight = context.saved_tensors
        input_weight_gradient, output_weight_gradient = (
            torch.zeros_like(input_weight),
            torch.zeros_like(output_weight),
        )
        while context.blocks:
            block, linear_units, units, hidden = context.blocks.pop()
            output_gradient = (
                gradient.index_select(0, block.indices).T.contiguous().mul_(block.norms)
            )
            linear_term = output_gradient @ block.directions
            output_weight_gradient.index_add_(
                0, linear_units, (linear_term @ input_weight.index_select(0, linear_units).T).T
            )
            input_weight_gradient.index_add_(
                0, linear_units, output_weight.index_select(0, linear_units) @ linear_term
            )
            output_weight_gradient.index_add_(0, units, (output_gradient @ hidden.T).T)
            hidden_gradient = hidden.sign_().mul_(
                output_weight.index_select(0, units) @ output_gradient
            )
            input_weight_gradient.index_add_(0, units, hidden_gradient @ block.directions)
        return None, None, input_weight_gradient, output_weight_gradient, None
