"""Graph convolutions on a block."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import FeatureMatrix, Linear, LinearMap, add_bias, concatenate_maps
from ray_fair.nn.module import BatchedModule


def _should_aggregate_first(
    x: FeatureMatrix, weight: Tensor
) -> TypeGuard[Tensor | ConstantFeatures]:
    """Return whether `(A @ x) @ weight` is cheaper than `A @ (x @ weight)`."""
    in_channels, out_channels = weight.shape[-2:]
    is_narrower_than_output = isinstance(x, Tensor) and in_channels <= out_channels
    return isinstance(x, ConstantFeatures) or is_narrower_than_output


def convolve(x: FeatureMatrix, block: Block, linear: LinearMap) -> Tensor:
    """Return `A @ x @ weight + bias`, multiplied in the cheaper order.

    Args:
        x: The features of `block.sources`, with shape (runs, sources, in_channels).
        block: Provides the adjacency matrix A.
        linear: The weight and the bias.

    Returns:
        A tensor of shape (runs, targets, out_channels).
    """
    if _should_aggregate_first(x, linear.weight):
        return linear(block.aggregate(x))
    return add_bias(block.aggregate(LinearMap(linear.weight)(x)), linear.bias)


def aggregate_linear(x: FeatureMatrix, block: Block, linear: LinearMap) -> Tensor:
    """Return `A @ (x @ weight + bias)`. Unlike in `convolve`, the bias is aggregated too."""
    if not isinstance(x, ConstantFeatures):
        return block.aggregate(linear(x))
    product = convolve(x, block, LinearMap(linear.weight))
    if linear.bias is None:
        return product
    return torch.addcmul(product.mT, linear.bias[..., None], block.row_sums[:, None]).mT


class GCNConv(BatchedModule):
    """A graph convolution, `A @ x @ weight + bias`, where A is the block's adjacency matrix.

    The weight is initialized Xavier uniform, and the bias to zero.
    """

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, out_channels)))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def get_map(self) -> LinearMap:
        """Return the weight and the bias as a `LinearMap`."""
        return LinearMap(self.weight, self.bias)

    def forward(self, x: FeatureMatrix, block: Block, head: LinearMap | None = None) -> Tensor:
        """Return the output for `block.targets`, with shape (runs, targets, out_channels).

        Args:
            x: The features of `block.sources`, with shape (runs, sources, in_channels).
            block: The edges to aggregate over.
            head: An optional linear map to apply to the output. `head` is composed with the layer's
                weight, so the layer's own output is not materialized.
        """
        return convolve(x, block, self.get_map().compose(head))


class SAGEConv(BatchedModule):
    """A GraphSAGE layer, `root_linear(x) + neighbour_linear(A @ x)`, initialized as in DGL."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.root_linear = Linear(in_channels, out_channels)
        self.neighbour_linear = Linear(in_channels, out_channels, bias=False)
        for linear in (self.root_linear, self.neighbour_linear):
            nn.init.xavier_uniform_(linear.weight, nn.init.calculate_gain("relu"))

    def forward(self, x: FeatureMatrix, block: Block) -> Tensor:
        """Map `x` from shape (runs, sources, in_channels) to (runs, targets, out_channels)."""
        if _should_aggregate_first(x, self.root_linear.weight):
            return self.root_linear(block.select_targets(x)) + self.neighbour_linear(
                block.aggregate(x)
            )
        concatenated_map = concatenate_maps(
            LinearMap(self.root_linear.weight), self.neighbour_linear.get_map()
        )
        root, messages = concatenated_map(x).chunk(2, -1)
        return add_bias(
            block.select_targets(root) + block.aggregate(messages), self.root_linear.bias
        )
