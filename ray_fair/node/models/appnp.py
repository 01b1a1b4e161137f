"""APPNP (Gasteiger et al. 2019) as in NIFA's code: linear layers, then one propagation step."""

from collections.abc import Sequence

from scipy import sparse
from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import aggregate_linear
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import Linear, get_layer_shapes, prepend_zero_logit
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel


class APPNP(NodeModel):
    """An MLP whose logits are propagated once. `APPNPParams` describes the arguments."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        layers: int,
        teleport: float,
        dropout: float,
    ) -> None:
        super().__init__(hop_count=1, embedding_hop_count=0 if layers > 1 else None)
        *shapes, last_shape = get_layer_shapes(in_channels, hidden, out_channels, layers)
        self.hidden_layers = nn.ModuleList(Linear(*shape) for shape in shapes)
        self.classifier = Linear(*last_shape)
        self.validates_in_training_pass = layers > 1
        self.teleport, self.dropout = teleport, Dropout(dropout)

    def get_adjacency(self, graph: Graph) -> sparse.csr_array:
        """Return (1 − teleport) Â + teleport I."""
        identity = sparse.eye_array(len(graph), format="csr")
        return (1 - self.teleport) * graph.propagation + self.teleport * identity

    def embed(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        h = self.hidden_layers[0](self.dropout(x))
        for layer in self.hidden_layers[1:]:
            h = layer(self.dropout(h.relu(), x.nodes))
        return h

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        h = self.embed(x, blocks).relu() if self.hidden_layers else x
        classifier = self.classifier.get_map().subtract_first_output()
        return prepend_zero_logit(aggregate_linear(self.dropout(h, x.nodes), blocks[0], classifier))
