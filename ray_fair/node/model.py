"""The base class of the node models."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse
from torch import Tensor

from ray_fair.core.registry import Protocol
from ray_fair.core.stages import StageContext
from ray_fair.nn.blocks import Block
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.losses import cross_entropy
from ray_fair.nn.module import BatchedModule
from ray_fair.node.batch import LabelledNodes, TrainingBatch
from ray_fair.node.graph import Graph
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer


class NodeModel(BatchedModule):
    """A node classifier whose tensors have shape (runs, nodes, channels).

    A subclass defines `forward(x, blocks)`, which returns the logits of the last block's targets,
    with shape (runs, targets, classes). Override `compute_loss` to change the loss, or
    `train_epoch` to change the sequence of optimizer steps.

    Args:
        hop_count: The number of blocks that `forward` takes.
        embedding_hop_count: The number of blocks that `embed` takes, or None if the model has no
            hidden layer.

    Attributes:
        notes: Messages, by name, that are recorded with each run of the batch.
    """

    validates_in_training_pass = False
    """Whether `forward` is the same in training and evaluation mode if no `Dropout` is active."""

    def __init__(self, hop_count: int, embedding_hop_count: int | None = None) -> None:
        super().__init__()
        self.hop_count, self.embedding_hop_count = hop_count, embedding_hop_count
        self.notes: dict[str, str] = {}

    def get_adjacency(self, graph: Graph) -> sparse.csr_array:
        """Return the adjacency matrix of the model's blocks: by default, D^-½ (A + I) D^-½."""
        return graph.propagation if self.hop_count else sparse.csr_array((len(graph), len(graph)))

    def embed(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        """Return the last hidden layer before its activation, with shape (runs, targets, width).

        By default, this calls `forward` with only `embedding_hop_count` blocks.
        """
        return self(x, blocks)

    def compute_loss(self, logits: Tensor, train: LabelledNodes) -> Tensor:
        """Return each run's loss, with shape (runs,), from `logits` (runs, nodes, classes)."""
        return cross_entropy(logits, train.labels, train.weights)

    def train_epoch(self, batch: TrainingBatch, trainer: Trainer) -> Tensor | None:
        """Validate the current weights, and then take one optimizer step.

        Returns:
            Each run's loss for the `train_loss` curve. An override may return None to omit it.
        """
        if self.validates_in_training_pass and not self._has_dropout():
            all_logits, train_size = self(*batch.train_and_val.inputs), batch.train.nodes.size
            trainer.validate(all_logits.detach()[:, train_size : train_size + batch.val_count])
            logits = all_logits[:, :train_size]
        else:
            self.validate(batch, trainer)
            logits = self(*batch.train.inputs)
        loss = self.compute_loss(logits, batch.train)
        trainer.minimize(loss)
        return loss

    def validate(self, batch: TrainingBatch, trainer: Trainer) -> None:
        """Record the validation logits of the current weights, in evaluation mode."""
        with trainer.evaluation_mode():
            trainer.validate(self(*batch.val.inputs)[:, : batch.val_count])

    def prepare(
        self, batch: TrainingBatch, settings: Sequence[OptimizerSettings], context: StageContext
    ) -> None:
        """Run setup that precedes the first epoch, such as pre-training. By default, do nothing.

        Args:
            batch: The training data.
            settings: The learning rate and weight decay of each run.
            context: Stores the checkpoints of a `Trainer` that this method creates.
        """

    def get_decayed_parameters(self) -> list[Tensor]:
        """Return the parameters that weight decay applies to: by default, all."""
        return list(self.parameters())

    def get_batch_signature(self, graph: Graph, protocol: Protocol) -> Hashable:
        """Return a value that must be equal for runs to be trained in one batch.

        Dropout draws a random number for each stored feature value, so by default runs with dense
        and sparse features are batched separately.
        """
        return isinstance(graph.features, np.ndarray)

    def _has_dropout(self) -> bool:
        return any(isinstance(layer, Dropout) and layer.rate for layer in self.modules())
