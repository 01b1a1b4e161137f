"""The training edges that an epoch uses: all of them, DropEdge's or FairDrop's."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ray_fair.link.decoders.graph import MaskedGraph, TrainingGraph
from ray_fair.link.decoders.params import TrainingParams
from ray_fair.nn.module import BatchedModule, make_hyperparameter

_FAIRDROP_PERIOD_EPOCHS = 10


class EdgeSample(NamedTuple):
    """The edges of one epoch."""

    graph: TrainingGraph
    """The graph of the training pass."""
    positive_weights: Tensor
    """For each of `undirected_edges`, the number of its directions in the loss: (runs, edges)."""


class EdgeSampler(BatchedModule):
    """Keeps every edge. Subclasses draw a sample in each call."""

    negatives_per_edge = 2

    def forward(self, graph: TrainingGraph) -> EdgeSample:
        return EdgeSample(graph, graph.compute_once(_get_full_edge_weights))


class DropEdge(EdgeSampler):
    """Rong et al.: an edge carries no message with probability `rate`, but stays a positive."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = make_hyperparameter(rate)

    def forward(self, graph: TrainingGraph) -> EdgeSample:
        weights = graph.compute_once(_get_full_edge_weights)
        is_kept = self.generators.draw_uniform(1, weights.shape[1]) >= self.rate[:, None, None]
        return EdgeSample(MaskedGraph(graph, is_kept.expand(-1, 2, -1)), weights)


class FairDrop(EdgeSampler):
    """Spinelli et al.: a direction is kept with probability ½ + `delta` if inter, else ½ − `delta`.

    The sample changes at epochs 1, 10, 20 and so on. `is_kept` and `epoch` are buffers, so they
    stay on the device and enter checkpoints.
    """

    negatives_per_edge = 1

    def __init__(self, delta: float, edge_count: int) -> None:
        super().__init__()
        self.delta = make_hyperparameter(delta)
        self.epoch = nn.Buffer(torch.zeros(1, 1, dtype=torch.int64))
        self.is_kept = nn.Buffer(torch.zeros(2, edge_count, dtype=torch.bool))

    def forward(self, graph: TrainingGraph) -> EdgeSample:
        self.epoch.add_(1)
        signs = graph.compute_once(_compute_inter_signs)
        probabilities = 0.5 + self.delta[:, None] * signs
        is_drawn = self.generators.draw_uniform(*self.is_kept.shape[1:]) < probabilities[:, None]
        is_redrawn = (self.epoch == 1) | (self.epoch % _FAIRDROP_PERIOD_EPOCHS == 0)
        self.is_kept.copy_((is_drawn & is_redrawn) | (self.is_kept & ~is_redrawn))
        return EdgeSample(MaskedGraph(graph, self.is_kept), self.is_kept.to(signs.dtype).sum(1))


def create_edge_sampler(params: TrainingParams, edge_count: int) -> EdgeSampler:
    """Return the sampler that `params.edges` names, for `edge_count` undirected edges."""
    if params.edges == "dropedge":
        return DropEdge(params.model_dump()["edge_dropout"])
    return FairDrop(params.delta, edge_count) if params.edges == "fairdrop" else EdgeSampler()


def _get_full_edge_weights(graph: TrainingGraph) -> Tensor:
    return torch.full_like(graph.direction_entries[:, 0], 2, dtype=graph.targets.backend.dtype)


def _compute_inter_signs(graph: TrainingGraph) -> Tensor:
    """Return (runs, edges): 1 if inter-group, −1 if intra-group, 0 if a group is unknown."""
    edges, groups = graph.undirected_edges, graph.targets.sensitive.flatten()
    first, second = groups[edges.rows], groups[edges.columns]
    signs = torch.where(first == second, -1, 1) * (torch.minimum(first, second) >= 0)
    return signs.view(len(graph.train_edges), -1).to(graph.targets.backend.dtype)
