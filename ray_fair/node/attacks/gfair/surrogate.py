"""G-FairAttack's surrogate: z = S²Xθ + b, trained to give both groups the same density of σ(z)."""

from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, hardshrink

from ray_fair.core.registry import Protocol
from ray_fair.core.stages import StageContext
from ray_fair.data.dataset import UNKNOWN
from ray_fair.nn.linear import Linear
from ray_fair.nn.module import BatchedModule
from ray_fair.node.attacks.gfair.density import compute_density_gap
from ray_fair.node.attacks.gfair.row_blocks import DropoutProduct, RowBlocks
from ray_fair.node.attacks.params import GFairParams
from ray_fair.node.attacks.surrogate import (
    compute_contrast_weights,
    create_seeded_module,
    require_no_divergence,
)
from ray_fair.node.graph import Graph
from ray_fair.node.task import NodeSplit, Task
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.selection import BestMetric
from ray_fair.training.trainer import Trainer, Validation

_WEIGHT_DECAY = 1e-5
# Smaller gradients are set to zero, because they cause slow subnormal arithmetic.
_MIN_LOGIT_GRADIENT = 1e-25


def build_mean_adjacency(graph: Graph) -> sparse.csr_array:
    """Return the row-normalized adjacency S = D⁻¹(A + I), with shape (nodes, nodes)."""
    adjacency = graph.build_adjacency()
    return sparse.csr_array(adjacency / adjacency.sum(1)[:, None])


class LinearSurrogate(BatchedModule):
    """Maps the rows of S²X to logits of shape (nodes,), for a batch of one run on a CPU."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.linear, self.product = Linear(in_channels, 1), DropoutProduct()

    def forward(self, rows: RowBlocks) -> Tensor:
        assert self.linear.bias is not None
        return self.product(rows, self.linear.weight.flatten()) + self.linear.bias[0]


def fit_surrogate(
    task: Task,
    params: GFairParams,
    protocol: Protocol,
    seed: int,
    context: StageContext | None = None,
) -> tuple[np.ndarray, float]:
    """Train the surrogate on `task`. `context`, if given, stores checkpoints.

    Returns:
        θ with shape (features,), and b. Under `strict` they are the last iterate, and under `paper`
        the iterate with the lowest validation loss.

    Raises:
        RunError: If training diverges.
    """
    graph, backend = task.graph, task.backend
    model = create_seeded_module(
        [partial(LinearSurrogate, graph.features.shape[1])], [seed], backend
    )
    weight, bias = model.parameters()
    nodes = np.union1d(np.flatnonzero(graph.sensitive != UNKNOWN), task.train.nodes)
    mean_adjacency = build_mean_adjacency(graph).astype(weight.detach().numpy().dtype)
    rows = RowBlocks(
        mean_adjacency[nodes] @ (mean_adjacency @ graph.features), mean_adjacency.dtype
    )
    group_weights = compute_contrast_weights(
        graph.sensitive[nodes] == 0, graph.sensitive[nodes] == 1
    )
    train_indices = backend.to_index_tensor(np.searchsorted(nodes, task.train.nodes))
    trainer = Trainer(model, [OptimizerSettings(params.lr, _WEIGHT_DECAY)], context)

    def compute_loss(logits: Tensor, labelled_logits: Tensor, labelled: NodeSplit) -> Tensor:
        labels = labelled.truth.labels.to(logits.dtype)
        classification_loss = binary_cross_entropy_with_logits(labelled_logits, labels)
        gap = compute_density_gap(logits.sigmoid(), group_weights)
        # A non-finite logit makes the last term NaN, which the trainer reports as divergence.
        return (classification_loss + gap + 0 * logits.detach().sum())[None]

    def compute_validation_loss() -> Tensor:
        projections = graph.features @ weight.detach().flatten().numpy()
        logits = torch.from_numpy(mean_adjacency @ (mean_adjacency @ projections)) + bias[0]
        return compute_loss(logits[nodes], logits[task.val.nodes], task.val)

    def run_epoch() -> Tensor:
        logits = model(rows)
        logits.register_hook(partial(hardshrink, lambd=_MIN_LOGIT_GRADIENT))
        loss = compute_loss(logits, logits[train_indices], task.train)
        trainer.minimize(loss)
        if protocol == "paper":
            with trainer.evaluation_mode():
                trainer.validate(compute_validation_loss())
        return loss

    validation = Validation(lambda losses: {"loss": losses}, [BestMetric("loss", minimize=True)])
    (result,) = trainer.fit(run_epoch, params.steps, validation if protocol == "paper" else None)
    require_no_divergence(result, model)
    return weight.detach().flatten().numpy(), bias.item()
