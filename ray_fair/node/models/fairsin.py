"""FairSIN (Yang et al. 2024) with its GCN encoder."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import create_rng
from ray_fair.core.stages import StageContext
from ray_fair.data.dataset import UNKNOWN
from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import Linear, LinearMap, apply_relu_layer, prepend_zero_logit
from ray_fair.nn.losses import binary_cross_entropy_gradient_only, linear_squared_error
from ray_fair.nn.module import BatchedModule, make_hyperparameter
from ray_fair.nn.nodes import NodeSet
from ray_fair.nn.sparse import map_distinct
from ray_fair.node.batch import TrainingBatch
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer

_REGRESSION_NODE_FRACTION = 0.9


class FactoredFeatures(NamedTuple):
    """φ(x) as `output_map(hidden)`, which avoids materializing a tensor as wide as the features."""

    hidden: Tensor
    output_map: LinearMap


class NeighbourEstimator(BatchedModule):
    """The MLP φ, which predicts the mean features of a node's neighbours in the other group."""

    def __init__(self, in_channels: int, hidden: int) -> None:
        super().__init__()
        self.lin1, self.lin2 = Linear(in_channels, hidden), Linear(hidden, hidden)
        self.lin3 = Linear(hidden, in_channels)

    def forward(self, x: ConstantFeatures) -> FactoredFeatures:
        h, hidden_map = apply_relu_layer(x, self.lin1.get_map(), self.lin2.get_map())
        return FactoredFeatures(*apply_relu_layer(h, hidden_map, self.lin3.get_map()))


class FairSIN(NodeModel):
    """A linear GCN on the features x + delta · φ(x). `FairSINParams` describes the arguments."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        delta: float,
        dropout: float,
        m_epochs: int,
        c_epochs: int,
        d_epochs: int,
    ) -> None:
        super().__init__(hop_count=1)
        self.estimator = NeighbourEstimator(in_channels, hidden)
        self.encoder = GCNConv(in_channels, hidden)
        nn.init.uniform_(self.encoder.weight, -(in_channels**-0.5), in_channels**-0.5)
        self.classifier, self.discriminator = Linear(hidden, 1), Linear(hidden, 1)
        self.delta, self.dropout = make_hyperparameter(delta), Dropout(dropout)
        self.m_epochs, self.c_epochs, self.d_epochs = m_epochs, c_epochs, d_epochs
        self.neutralizes_at_inference = True

    def get_adjacency(self, graph: Graph) -> sparse.csr_array:
        return graph.propagation_with_all_loops

    def get_decayed_parameters(self) -> list[Tensor]:
        return list(self.estimator.parameters())

    def get_batch_signature(self, graph: Graph, protocol: Protocol) -> Hashable:
        return super().get_batch_signature(graph, protocol), _has_inter_group_edges(graph, protocol)

    def prepare(
        self, batch: TrainingBatch, settings: Sequence[OptimizerSettings], context: StageContext
    ) -> None:
        # The authors' code validates and tests on the raw features.
        self.neutralizes_at_inference = batch.protocol == "strict"
        if not _has_inter_group_edges(batch.tasks[0].graph, batch.protocol):
            self.m_epochs = 0
            self.notes["no_inter_edges"] = (
                "no edge connects two groups, so the neighbour feature regression was skipped"
            )

    def compute_logits(
        self,
        x: ConstantFeatures,
        blocks: Sequence[Block],
        head: Linear,
        estimates: FactoredFeatures | None,
    ) -> Tensor:
        """Return `head(encoder(x + delta * estimates))`, with shape (runs, nodes, 1).

        `estimates` is `self.estimator(x)`, or None to omit that term. All maps after it are linear,
        so they are composed into one weight column.
        """
        composed_map = self.encoder.get_map().compose(head.get_map())
        logits = composed_map(self.dropout(blocks[0].aggregate(x)))
        if estimates is None:
            return logits
        readout = estimates.output_map.compose(
            LinearMap(self.delta[:, None, None] * composed_map.weight)
        )
        return logits + blocks[0].aggregate(readout(estimates.hidden))

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        estimates = self.estimator(x) if self.neutralizes_at_inference else None
        return prepend_zero_logit(self.compute_logits(x, blocks, self.classifier, estimates))

    def train_epoch(self, batch: TrainingBatch, trainer: Trainer) -> None:
        """Run the estimator, classifier and discriminator steps in order, and then validate."""
        nodes, train = batch.all_nodes, batch.train

        for _ in range(self.m_epochs):
            inputs, targets = batch.compute_once(_build_regression_data)
            hidden, output_map = self.estimator(inputs)
            trainer.minimize(linear_squared_error(hidden, output_map, targets), self.estimator)

        with torch.no_grad():
            estimates = self.estimator(train.inputs.x)
        for _ in range(self.c_epochs):
            logits = self.compute_logits(*train.inputs, self.classifier, estimates)
            loss = binary_cross_entropy_gradient_only(logits, train.labels, train.weights)
            trainer.minimize(loss, self.encoder, self.classifier)

        for _ in range(self.d_epochs):
            logits = self.compute_logits(
                *nodes.inputs, self.discriminator, self.estimator(nodes.inputs.x)
            )
            loss = binary_cross_entropy_gradient_only(
                logits, nodes.groups, nodes.known_group_weights
            )
            trainer.minimize(loss, self.encoder, self.discriminator, self.estimator)
        self.validate(batch, trainer)


def _build_regression_data(batch: TrainingBatch) -> tuple[ConstantFeatures, ConstantFeatures]:
    """Return φ's inputs and targets, on a random 90% of the nodes with an inter-group edge."""
    graphs = [task.graph for task in batch.tasks]
    means = map_distinct(lambda graph: _build_inter_group_mean(graph, batch.protocol), graphs)
    indices, factors = [], []
    for mean, seed in zip(means, batch.seeds, strict=True):
        nodes = create_rng(seed, "victim", "fitted").permutation(
            np.flatnonzero(np.diff(mean.indptr))
        )
        indices.append(np.sort(nodes[: int(_REGRESSION_NODE_FRACTION * len(nodes))]))
        factors.append((mean[indices[-1]],))
    regression_nodes = NodeSet(batch.graphs, indices)
    return ConstantFeatures(regression_nodes), ConstantFeatures(regression_nodes, factors)


def _build_inter_group_mean(graph: Graph, protocol: Protocol) -> sparse.csr_array:
    """Return the matrix whose row u averages over u's neighbours in another group."""
    edges = graph.edges[_compute_inter_group_edge_mask(graph, protocol)]
    rows, columns = np.concatenate([edges, edges[:, ::-1]]).T
    weights = 1 / np.bincount(rows)[rows]
    return sparse.csr_array((weights, (rows, columns)), shape=(len(graph), len(graph)))


def _compute_inter_group_edge_mask(graph: Graph, protocol: Protocol) -> np.ndarray:
    """Return a mask of the edges between groups. Under `paper`, `UNKNOWN` is a third group."""
    source_groups, target_groups = graph.sensitive[graph.edges].T
    is_known = np.minimum(source_groups, target_groups) != UNKNOWN
    return (source_groups != target_groups) & (is_known | (protocol == "paper"))


def _has_inter_group_edges(graph: Graph, protocol: Protocol) -> bool:
    return bool(_compute_inter_group_edge_mask(graph, protocol).any())
