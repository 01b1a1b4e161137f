"""FairGAT (Kose and Shen 2024), reconstructed without the paper's text or code.

Each channel's standard deviation is computed over all nodes, so every pass covers the whole graph.
"""

from collections.abc import Sequence

import torch
from scipy import sparse
from torch import Tensor, nn

from ray_fair.data.dataset import UNKNOWN
from ray_fair.nn.attention import GATConv, score_edges
from ray_fair.nn.blocks import Block, ModelInput, build_input
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import FeatureMatrix, Linear, LinearMap, add_bias, get_layer_shapes
from ray_fair.nn.matmul import matmul
from ray_fair.nn.module import make_hyperparameter
from ray_fair.nn.nodes import NodeSet, select_rows
from ray_fair.nn.normalization import compute_channel_deviations, compute_spectral_norm
from ray_fair.nn.pattern import segment_softmax
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel


class FairGATConv(GATConv):
    """Attention in which each node's inter-group edges have a fixed total weight.

    That total is at most `alpha_max`. The transformed and the aggregated features are each scaled
    to standard deviation `eta` in every channel, which cancels the paper's division of `weight` by
    its spectral norm.
    """

    def __init__(self, in_channels: int, out_channels: int, alpha_max: float, eta: float) -> None:
        super().__init__(in_channels, out_channels)
        self.alpha_max, self.eta = make_hyperparameter(alpha_max), make_hyperparameter(eta)

    def forward(self, x: FeatureMatrix, block: Block, head: LinearMap | None = None) -> Tensor:
        values = self._rescale_channels(LinearMap(self.weight)(x), block.sources)
        segments, attention_totals = block.compute_once(self._partition_attention)
        scores = score_edges(matmul(values, self.attention), block)
        weights = segment_softmax(scores, segments, 2 * block.edges.shape[0]) * attention_totals
        output = self._rescale_channels(
            add_bias(block.edges.multiply(weights, values), self.bias), block.targets
        )
        return head(output) if head else output

    def _rescale_channels(self, h: Tensor, nodes: NodeSet) -> Tensor:
        return h * (self.eta[:, None, None] / compute_channel_deviations(h, nodes.mean_weights))

    def _partition_attention(self, block: Block) -> tuple[Tensor, Tensor]:
        """Return each edge's softmax segment and that segment's total weight, both (edges,).

        A target has two segments: one for its inter-group edges, and one for all others.
        """
        groups, edges = block.targets.sensitive, block.edges
        target_groups = groups.flatten()[edges.rows]
        source_groups = block.sources.sensitive.flatten()[edges.columns]
        is_known = torch.minimum(target_groups, source_groups) != UNKNOWN
        is_inter_group = (target_groups != source_groups) & is_known
        has_inter_group_edge = torch.zeros_like(groups, dtype=torch.bool)
        has_inter_group_edge.view(-1)[edges.rows[is_inter_group]] = True
        # R₀ + R₁, where R_g is the fraction of group g's nodes with an inter-group edge.
        mean_weights = sum(block.targets.make_mean_weights(groups == group) for group in (0, 1))
        boundary_fraction_sum = (mean_weights * has_inter_group_edge).sum(1)
        run_totals = torch.minimum(self.alpha_max, 1 / boundary_fraction_sum)
        inter_group_totals = (run_totals[:, None] * has_inter_group_edge).flatten()[edges.rows]
        segments = 2 * edges.rows + is_inter_group
        return segments, torch.where(is_inter_group, inter_group_totals, 1 - inter_group_totals)


class FairGAT(NodeModel):
    """Fair attention layers and a linear classifier. `FairGATParams` describes the arguments."""

    validates_in_training_pass = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        layers: int,
        dropout: float,
        alpha_max: float,
        eta: float,
    ) -> None:
        super().__init__(hop_count=0, embedding_hop_count=0)
        shapes = get_layer_shapes(in_channels, hidden, hidden, layers)
        self.convs = nn.ModuleList(FairGATConv(*shape, alpha_max, eta) for shape in shapes)
        self.classifier, self.dropout = Linear(hidden, out_channels), Dropout(dropout)

    def get_adjacency(self, graph: Graph) -> sparse.csr_array:
        return graph.propagation

    def embed(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        (all_x, (block,)), indices = x.nodes.compute_once(_expand_to_graph)
        h = self.convs[0](all_x, block)
        for conv in self.convs[1:]:
            h = conv(self.dropout(h.relu(), block.sources), block)
        return select_rows(h, indices)

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        weight, bias = self.classifier.get_map()
        normalized = LinearMap(weight / compute_spectral_norm(weight)[:, None, None], bias)
        return normalized(self.dropout(self.embed(x, blocks).relu(), x.nodes))


def _expand_to_graph(nodes: NodeSet) -> tuple[ModelInput, Tensor]:
    """Return the input for all nodes of the graphs, and the flat indices of `nodes` in it."""
    all_nodes = NodeSet(nodes.graphs, [graph.all_nodes for graph in nodes.graphs])
    return build_input(all_nodes, 1), nodes.get_flat_indices(nodes.indices, all_nodes)
