"""A copy of the built-in GCN with a custom loss: --set model=examples/my_parity_gcn.py:ParityGCN

The changes to ray_fair/node/models/gcn.py are the defaults, `penalty` and `compute_loss`.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from ray_fair.nn import Block, ConstantFeatures, Dropout, GCNConv, cross_entropy, get_layer_shapes
from ray_fair.own import LabelledNodes, NodeModel


class ParityGCN(NodeModel):
    validates_in_training_pass = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int = 128,
        layers: int = 2,
        dropout: float = 0.0,
        penalty: float = 1.0,
    ) -> None:
        super().__init__(layers, embedding_hop_count=layers - 1 or None)
        shapes = get_layer_shapes(in_channels, hidden, out_channels, layers)
        self.convs = nn.ModuleList(GCNConv(*shape) for shape in shapes)
        self.dropout = Dropout(dropout)
        self.penalty = penalty

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        h = self.convs[0](x, blocks[0])
        for index, block in enumerate(blocks[1:], 1):
            h = self.convs[index](self.dropout(h.relu(), block.sources), block)
        return h

    def compute_loss(self, logits: Tensor, train: LabelledNodes) -> Tensor:
        """Add the gap between the mean predictions of groups 0 and 1 to the cross-entropy."""
        first, second = (train.nodes.make_mean_weights(train.groups == group) for group in (0, 1))
        gaps = ((first - second)[..., None] * logits.softmax(-1)).sum(1).abs()
        return cross_entropy(logits, train.labels, train.weights) + self.penalty * gaps.mean(-1)
