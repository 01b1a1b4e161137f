"""The surrogate of FA-GNN and FATE: a two-layer GCN without activation."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv, convolve
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import Linear, LinearMap
from ray_fair.nn.module import BatchedModule
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.node.attacks.surrogate import require_no_divergence
from ray_fair.node.batch import LabelledNodes
from ray_fair.node.task import NodeSplit
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer


class LinearGCN(BatchedModule):
    """Â·dropout(ÂXW₁ + b₁)·W₂ + b₂. With `has_head`, a linear layer maps that to one logit."""

    def __init__(
        self, in_channels: int, out_channels: int, hidden: int, *, has_head: bool = False
    ) -> None:
        super().__init__()
        self.conv1, self.conv2 = GCNConv(in_channels, hidden), GCNConv(hidden, out_channels)
        for parameter in self.parameters():
            bound = parameter.shape[-1] ** -0.5
            nn.init.uniform_(parameter, -bound, bound)
        self.head = Linear(out_channels, 1) if has_head else None
        self.dropout = Dropout(0.5)

    def get_output_map(self) -> LinearMap:
        """Return the second layer's affine map, composed with that of the head if there is one."""
        return self.conv2.get_map().compose(self.head.get_map() if self.head else None)

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        """Return logits of shape (runs, nodes, outputs), for the output nodes of `blocks[1]`."""
        hidden = self.dropout(self.conv1(x, blocks[0]), blocks[1].sources)
        return convolve(hidden, blocks[1], self.get_output_map())


def fit_linear_gcn(
    model: LinearGCN,
    graph: GraphInput,
    train: NodeSplit,
    compute_loss: Callable[[Tensor, Tensor, Tensor], Tensor],
    settings: OptimizerSettings,
    step_count: int,
) -> None:
    """Minimize `compute_loss(logits, labels, weights)` on the nodes of `train`, for a single run.

    Raises:
        RunError: If training diverges.
    """
    nodes = LabelledNodes(NodeSet([graph], [train.nodes]), 2, [train.truth.labels])
    trainer = Trainer(model, [settings])

    def run_epoch() -> Tensor:
        loss = compute_loss(model(*nodes.inputs), nodes.labels, nodes.weights)
        trainer.minimize(loss)
        return loss

    (result,) = trainer.fit(run_epoch, step_count)
    require_no_divergence(result, model)
