"""Single-head graph attention (Veličković et al. 2018) on a block."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from ray_fair.nn.blocks import Block
from ray_fair.nn.linear import FeatureMatrix, LinearMap, add_bias, concatenate_maps
from ray_fair.nn.matmul import MAX_NARROW_WIDTH, matmul
from ray_fair.nn.module import BatchedModule
from ray_fair.nn.pattern import segment_softmax

NEGATIVE_SLOPE = 0.2


def score_edges(node_scores: Tensor, block: Block) -> Tensor:
    """Return the unnormalized attention score of each entry of `block.edges`, with shape (edges,).

    Args:
        node_scores: Shape (runs, sources, 2). Column 0 is a node's score as the source of an edge,
            and column 1 its score as the target.
        block: The edges to score.
    """
    source_scores, target_scores = node_scores.split(1, -1)
    edges = block.edges
    target_scores = block.select_targets(target_scores).flatten().index_select(0, edges.rows)
    scores = source_scores.flatten().index_select(0, edges.columns) + target_scores
    return leaky_relu(scores, NEGATIVE_SLOPE)


class GATConv(BatchedModule):
    """A single-head graph attention layer.

    As in DGL, `weight` is initialized Xavier normal with gain √2, and `bias` to zero.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        weight = torch.empty(in_channels, out_channels)
        self.weight = nn.Parameter(nn.init.xavier_normal_(weight, nn.init.calculate_gain("relu")))
        # Column 0 scores a transformed node as a source, and column 1 as a target.
        self.attention = nn.Parameter(torch.randn(out_channels, 2) * (2 / out_channels) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: FeatureMatrix, block: Block, head: LinearMap | None = None) -> Tensor:
        """Return the output for `block.targets`, with shape (runs, targets, out_channels).

        Args:
            x: The features of `block.sources`, with shape (runs, sources, in_channels).
            block: The edges to attend over.
            head: An optional linear map to apply to the output. `head` is composed with the layer's
                weight, so the layer's own output is not materialized.
        """
        weight, bias = LinearMap(self.weight, self.bias).compose(head)
        value_map, score_map = LinearMap(weight), LinearMap(matmul(self.weight, self.attention))
        if weight.shape[-1] <= MAX_NARROW_WIDTH:
            concatenated = concatenate_maps(value_map, score_map)(x)
            values, node_scores = concatenated.split([weight.shape[-1], 2], -1)
        else:
            values, node_scores = value_map(x), score_map(x)
        edges = block.edges
        weights = segment_softmax(score_edges(node_scores, block), edges.rows, edges.shape[0])
        return add_bias(edges.multiply(weights, values), bias)
