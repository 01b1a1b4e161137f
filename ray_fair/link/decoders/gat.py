"""Graph attention (Veličković et al.) with self-loops and concatenated heads."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.link.decoders.model import EpochFeatures, LinkDecoder
from ray_fair.nn.attention import NEGATIVE_SLOPE
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.linear import FeatureMatrix, LinearMap, add_bias, get_layer_shapes
from ray_fair.nn.matmul import matmul
from ray_fair.nn.module import BatchedModule
from ray_fair.nn.pattern import SparsityPattern, segment_softmax


class GAT(LinkDecoder):
    """The `gat` decoder. `GatParams` describes the arguments after `in_channels`."""

    def __init__(
        self,
        in_channels: int,
        hidden: int,
        layers: int,
        heads: int,
        activation: str,
        dropout: float,
    ) -> None:
        super().__init__()
        shapes = get_layer_shapes(in_channels, hidden, hidden, layers)
        self.convs = nn.ModuleList(MultiHeadGATConv(*shape, heads) for shape in shapes)
        self.activation = nn.ReLU() if activation == "relu" else nn.Identity()
        self.dropout = Dropout(dropout)

    def forward(self, x: EpochFeatures, graph: TrainingGraph) -> Tensor:
        first, *others = self.convs
        states = self.dropout(x.apply_layer(first, graph))
        for conv in others:
            states = self.dropout(conv(self.activation(states), graph))
        return states


class MultiHeadGATConv(BatchedModule):
    """The heads share `out_channels` equally. Initialized as in PyG: Xavier uniform, zero bias."""

    def __init__(self, in_channels: int, out_channels: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.weight = _create_weight(in_channels, out_channels)
        self.target_attention = _create_weight(head_count, out_channels // head_count)
        self.source_attention = _create_weight(head_count, out_channels // head_count)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: FeatureMatrix, graph: TrainingGraph) -> Tensor:
        edges, entries = graph.unmasked.compute_once(_expand_heads, self.head_count)
        values = LinearMap(self.weight)(x).contiguous()
        target_scores, source_scores = self._score_nodes(values)
        scores = target_scores.index_select(0, edges.rows)
        scores = scores + source_scores.index_select(0, edges.columns)
        scores = leaky_relu(scores, NEGATIVE_SLOPE)
        if graph.mask is not None:
            scores = scores + graph.mask.to(scores.dtype).log_().index_select(0, entries)
        weights = segment_softmax(scores, edges.rows, edges.shape[0])
        messages = edges.multiply(weights, values.view(edges.shape[1], -1))
        return add_bias(messages.view_as(values), self.bias)

    def _score_nodes(self, values: Tensor) -> list[Tensor]:
        """Return the flat score of each (run, node, head) as a target, and as a source."""
        # One product with a block-diagonal matrix scores every head in both roles.
        blocks = [
            torch.diag_embed(attention.mT).transpose(1, 2).flatten(1, 2)
            for attention in (self.target_attention, self.source_attention)
        ]
        return [scores.flatten() for scores in matmul(values, torch.cat(blocks, -1)).chunk(2, -1)]


def _create_weight(row_count: int, column_count: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(row_count, column_count)))


def _expand_heads(graph: TrainingGraph, head_count: int) -> tuple[SparsityPattern, Tensor]:
    """Return the graph over (node, head) pairs, and each entry's index into `graph.edges`."""
    edges = graph.edges
    head_indices = torch.arange(head_count, device=edges.rows.device)
    rows, columns = (
        (nodes[:, None] * head_count + head_indices).flatten()
        for nodes in (edges.rows, edges.columns)
    )
    rows, order = rows.sort(stable=True)
    row_count = edges.shape[0] * head_count
    return SparsityPattern(rows, columns[order], (row_count, row_count)), order // head_count
