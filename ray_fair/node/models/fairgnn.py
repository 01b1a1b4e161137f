"""FairGNN (Dai and Wang 2021) with its attention backbone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import elu, gelu

from ray_fair.core.stages import StageContext
from ray_fair.data.dataset import UNKNOWN
from ray_fair.nn.attention import GATConv
from ray_fair.nn.blocks import Block, build_input
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import (
    Linear,
    LinearMap,
    concatenate_maps,
    get_layer_shapes,
    prepend_zero_logit,
)
from ray_fair.nn.losses import binary_cross_entropy, scale_gradient
from ray_fair.nn.module import BatchedModule, make_hyperparameter
from ray_fair.nn.normalization import LayerNorm
from ray_fair.nn.sparse import map_distinct
from ray_fair.node.batch import BatchNodes, TrainingBatch
from ray_fair.node.model import NodeModel
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.selection import BestMetric
from ray_fair.training.trainer import Trainer, Validation

_STEPS_PER_VALIDATION = 10


class GroupEstimator(BatchedModule):
    """A two-layer GCN with a linear head that predicts the sensitive group."""

    def __init__(self, in_channels: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.conv1, self.conv2 = GCNConv(in_channels, hidden), GCNConv(hidden, hidden)
        self.head, self.dropout = Linear(hidden, 1), Dropout(dropout)

    def encode(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        """Return the first layer's activations, with shape (runs, targets of block 0, hidden)."""
        return self.conv1(x, blocks[0]).relu()

    def decode(self, h: Tensor, block: Block) -> Tensor:
        """Return the logit of group 1 from `encode`'s result `h`, with shape (runs, targets)."""
        return self.conv2(self.dropout(h, block.sources), block, self.head.get_map())[..., 0]

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        """Return the logit of group 1, with shape (runs, nodes)."""
        return self.decode(self.encode(x, blocks), blocks[1])

    def pretrain(
        self,
        batch: TrainingBatch,
        settings: Sequence[OptimizerSettings],
        context: StageContext,
        step_count: int,
    ) -> None:
        """Train on the training nodes' groups, and then freeze the weights.

        Validation follows steps 1, 11, 21 and so on, up to `step_count`. The weights with the
        highest validation accuracy are kept.
        """
        train, val = (BatchNodes(split.nodes, hop_count=2) for split in (batch.train, batch.val))
        val_groups = val.groups[:, : batch.val_count]
        trainer = Trainer(self, settings, context)

        def run_steps() -> None:
            for step in range(_STEPS_PER_VALIDATION):
                logits = self(*train.inputs)
                trainer.minimize(
                    binary_cross_entropy(logits, train.groups, train.known_group_weights)
                )
                if step == 0:
                    with trainer.evaluation_mode():
                        trainer.validate(self(*val.inputs)[:, : batch.val_count])

        validation = Validation(
            lambda logits: {"correct": ((logits > 0) == val_groups).sum(-1)},
            [BestMetric("correct")] * len(settings),
        )
        trainer.fit(run_steps, math.ceil(step_count / _STEPS_PER_VALIDATION), validation)
        self.requires_grad_(False)


class FairGNN(NodeModel):
    """A GAT with an adversary and a covariance penalty. `FairGNNParams` describes the arguments."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        layers: int,
        dropout: float,
        alpha: float,
        beta: float,
        estimator_epochs: int,
    ) -> None:
        super().__init__(layers, embedding_hop_count=layers)
        shapes = get_layer_shapes(in_channels, hidden, hidden, layers)
        self.convs = nn.ModuleList(GATConv(*shape) for shape in shapes)
        self.norms = nn.ModuleList(LayerNorm(hidden) for _ in range(layers - 2))
        if self.norms:
            for conv in self.convs:
                # The weight is stored transposed, so its fan-out is the layer's fan-in.
                nn.init.kaiming_normal_(conv.get_parameter("weight"), mode="fan_out")
        self.classifier, self.adversary = Linear(hidden, 1), Linear(hidden, 1)
        self.estimator = GroupEstimator(in_channels, hidden, dropout)
        self.dropout = Dropout(dropout)
        self.alpha, self.beta = make_hyperparameter(alpha), make_hyperparameter(beta)
        self.estimator_epochs = estimator_epochs

    def embed(
        self, x: ConstantFeatures, blocks: Sequence[Block], head: LinearMap | None = None
    ) -> Tensor:
        """Return the backbone's output (runs, targets, hidden), or `head` applied to it."""
        h = self.convs[0](self.dropout(x), blocks[0])
        h = gelu(h) if self.norms else elu(h, inplace=True)
        for index, (norm, block) in enumerate(zip(self.norms, blocks[1:-1], strict=True), 1):
            update = self.convs[index](self.dropout(h, block.sources), block)
            h = block.select_targets(h) + gelu(norm(update))
        return self.convs[-1](self.dropout(h, blocks[-1].sources), blocks[-1], head)

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        return prepend_zero_logit(self.embed(x, blocks, self.classifier.get_map()))

    def prepare(
        self, batch: TrainingBatch, settings: Sequence[OptimizerSettings], context: StageContext
    ) -> None:
        self.estimator.pretrain(batch, settings, context, self.estimator_epochs)

    def train_epoch(self, batch: TrainingBatch, trainer: Trainer) -> None:
        """Update the backbone, the classifier and the adversary in one step, and then validate."""
        nodes, train = batch.all_nodes, batch.train
        constants = batch.compute_once(self._build_constants)
        # As in the authors' code, dropout stays enabled in the frozen estimator.
        estimates = self.estimator.decode(constants.estimator_hidden, nodes.inputs.blocks[0])
        groups = torch.where(constants.is_group_given, nodes.groups, estimates.sigmoid())

        # The loss contains -beta * adversary_loss, so the adversary's gradient is divided by -beta.
        # With beta == 0, that gradient is zero.
        factors = -1 / self.beta.where(self.beta > 0, 1)
        adversary = self.adversary.get_map().transform(
            lambda parameter: scale_gradient(parameter, factors)
        )
        heads = concatenate_maps(self.classifier.get_map(), adversary)
        logits, group_logits = self.embed(*nodes.inputs, heads).unbind(-1)

        train_logits = logits.gather(1, constants.train_indices)
        centered_groups = groups - (groups * nodes.weights).sum(1, keepdim=True)
        covariance = (centered_groups * nodes.weights * logits.sigmoid()).sum(1)
        trainer.minimize(
            binary_cross_entropy(train_logits, train.labels, train.weights)
            + self.alpha * covariance.abs()
            - self.beta * binary_cross_entropy(group_logits, groups, nodes.weights)
        )
        self.validate(batch, trainer)

    def _build_constants(self, batch: TrainingBatch) -> _EpochConstants:
        nodes, train_nodes = batch.all_nodes, batch.train.nodes
        is_train = map_distinct(np.isin, nodes.nodes.indices, train_nodes.indices)
        return _EpochConstants(
            estimator_hidden=self.estimator.encode(*build_input(nodes.nodes, 1)),
            is_group_given=nodes.nodes.pad(is_train).bool() & (nodes.groups != UNKNOWN),
            train_indices=train_nodes.pad(train_nodes.indices),
        )


@dataclass(frozen=True)
class _EpochConstants:
    """The tensors that every epoch reads, each with leading dimensions (runs, nodes)."""

    estimator_hidden: Tensor
    is_group_given: Tensor
    """True for the training nodes whose group is known."""
    train_indices: Tensor
