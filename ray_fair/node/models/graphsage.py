"""GraphSAGE (Hamilton et al. 2017) with mean aggregation over all neighbours and the self-loop."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import SAGEConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import get_layer_shapes
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel


class GraphSAGE(NodeModel):
    """GraphSAGE layers with ReLU activations. `LayeredParams` describes the arguments."""

    validates_in_training_pass = True

    def __init__(
        self, in_channels: int, out_channels: int, hidden: int, layers: int, dropout: float
    ) -> None:
        super().__init__(layers, embedding_hop_count=layers - 1 or None)
        shapes = get_layer_shapes(in_channels, hidden, out_channels, layers)
        self.convs = nn.ModuleList(SAGEConv(*shape) for shape in shapes)
        self.dropout = Dropout(dropout)

    def get_adjacency(self, graph: Graph) -> sparse.csr_array:
        """Return D⁻¹ (A + I)."""
        adjacency = graph.build_adjacency()
        degrees = np.diff(adjacency.indptr)
        adjacency.data /= np.repeat(degrees, degrees)
        return adjacency

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        h = self.convs[0](x, blocks[0])
        for index, block in enumerate(blocks[1:], 1):
            h = self.convs[index](self.dropout(h.relu(), block.sources), block)
        return h
