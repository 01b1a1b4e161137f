"""A multilayer perceptron on node features, which ignores the edges."""

from collections.abc import Sequence

from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import Linear, get_layer_shapes
from ray_fair.node.model import NodeModel


class MLP(NodeModel):
    """Linear layers with ReLU activations. `MLPParams` describes the arguments."""

    def __init__(
        self, in_channels: int, out_channels: int, hidden: int, layers: int, dropout: float
    ) -> None:
        super().__init__(hop_count=0, embedding_hop_count=0 if layers > 1 else None)
        *shapes, last_shape = get_layer_shapes(in_channels, hidden, out_channels, layers)
        self.hidden_layers = nn.ModuleList(Linear(*shape) for shape in shapes)
        self.classifier = Linear(*last_shape)
        self.dropout = Dropout(dropout)

    def embed(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        h = self.hidden_layers[0](x)
        for layer in self.hidden_layers[1:]:
            h = layer(self.dropout(h.relu(), x.nodes))
        return h

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        if not self.hidden_layers:
            return self.classifier(x)
        return self.classifier(self.dropout(self.embed(x, blocks).relu(), x.nodes))
