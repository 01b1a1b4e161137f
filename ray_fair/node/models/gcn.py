"""GCN (Kipf and Welling 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import get_layer_shapes
from ray_fair.node.model import NodeModel


class GCN(NodeModel):
    """Graph convolutions with ReLU activations. `LayeredParams` describes the arguments."""

    validates_in_training_pass = True

    def __init__(
        self, in_channels: int, out_channels: int, hidden: int, layers: int, dropout: float
    ) -> None:
        super().__init__(layers, embedding_hop_count=layers - 1 or None)
        shapes = get_layer_shapes(in_channels, hidden, out_channels, layers)
        self.convs = nn.ModuleList(GCNConv(*shape) for shape in shapes)
        self.dropout = Dropout(dropout)

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        h = self.convs[0](x, blocks[0])
        for index, block in enumerate(blocks[1:], 1):
            h = self.convs[index](self.dropout(h.relu(), block.sources), block)
        return h
