"""SGC (Wu et al. 2019): logistic regression on features that are propagated `layers` times."""

from collections.abc import Sequence

from torch import Tensor

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import prepend_zero_logit
from ray_fair.node.model import NodeModel


class SGC(NodeModel):
    """A linear classifier on propagated features. `SGCParams` describes the arguments."""

    def __init__(self, in_channels: int, out_channels: int, layers: int, dropout: float) -> None:
        super().__init__(hop_count=layers)
        self.classifier = GCNConv(in_channels, out_channels)
        self.dropout = Dropout(dropout)

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        for block in blocks:
            x = block.aggregate(x)
        classifier = self.classifier.get_map().subtract_first_output()
        return prepend_zero_logit(classifier(self.dropout(x)))
