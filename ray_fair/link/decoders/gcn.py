"""Graph convolutions (Kipf and Welling) with self-loops and symmetric normalization."""

from torch import Tensor, nn

from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.link.decoders.model import EpochFeatures, LinkDecoder
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.linear import get_layer_shapes


class GCN(LinkDecoder):
    """The `gcn` decoder. `ConvolutionParams` describes the arguments after `in_channels`."""

    def __init__(
        self, in_channels: int, hidden: int, layers: int, activation: str, dropout: float
    ) -> None:
        super().__init__()
        shapes = get_layer_shapes(in_channels, hidden, hidden, layers)
        self.convs = nn.ModuleList(GCNConv(*shape) for shape in shapes)
        self.activation = nn.ReLU() if activation == "relu" else nn.Identity()
        self.dropout = Dropout(dropout)

    def forward(self, x: EpochFeatures, graph: TrainingGraph) -> Tensor:
        first, *others = self.convs
        states = self.dropout(x.apply_layer(first, graph))
        for conv in others:
            states = self.dropout(conv(self.activation(states), graph))
        return states
