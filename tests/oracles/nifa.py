"""Reference implementations of NIFA's two optimizations in plain PyG, on the whole graph."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.utils import spmm

from tests.oracles.node_models import (
    PlainGCN,
    build_normalized_adjacency,
    draw_xavier_uniform,
    get_dense_features,
    take_gradient_step,
)


class ReferenceUncertainty:
    def __init__(self, graph, labelled, params, rng, backend):
        self.nodes, self.labels = backend.to_index_tensor(labelled.nodes), labelled.truth.labels
        self.params = params
        self.x = get_dense_features(graph, backend)
        self.adjacency = build_normalized_adjacency(graph, backend)
        shapes = (self.x.shape[1], params.hidden), (params.hidden, labelled.truth.classes)
        self.weights = [
            nn.Parameter(backend.to_tensor(draw_xavier_uniform(rng, shape, 2**0.5)))
            for shape in shapes
        ]
        self.masks = [
            [backend.to_tensor(rng.random(shape) < params.keep) for shape in shapes]
            for _ in range(params.samples)
        ]
        self.optimizer = torch.optim.Adam(self.weights, params.uncertainty_lr)

    def iterate_logits(self):
        weight1, weight2 = self.weights
        for mask1, mask2 in self.masks:
            hidden = spmm(self.adjacency, self.x @ (weight1 * mask1)).relu()
            yield spmm(self.adjacency, hidden @ (weight2 * mask2))

    def train_step(self):
        loss = sum(
            F.cross_entropy(logits[self.nodes], self.labels) for logits in self.iterate_logits()
        )
        penalty = sum(weight.square().mean() for weight in self.weights)
        take_gradient_step(
            (loss + (1 - self.params.keep) * penalty) / self.params.samples, self.optimizer
        )

    @torch.no_grad()
    def compute_uncertainty(self):
        return torch.stack([logits.softmax(1) for logits in self.iterate_logits()]).var(0).mean(1)


class ReferenceInjection:
    def __init__(self, task, structure, rng, *, alpha, beta, hidden, lr):
        self.train, self.alpha, self.beta = task.train, alpha, beta
        self.nodes, self.serves = map(
            task.backend.to_index_tensor, (task.train.nodes, structure.serves)
        )
        self.x = get_dense_features(task.graph, task.backend)
        self.feature_range = self.x.amin(0), self.x.amax(0)
        self.adjacency = build_normalized_adjacency(task.graph.apply_edit(structure), task.backend)
        initial_features = rng.normal(0.5, 0.5, structure.features.shape)
        self.features = nn.Parameter(task.backend.to_tensor(initial_features))
        self.surrogate = PlainGCN(task, rng, hidden)
        self.feature_optimizer = torch.optim.Adam([self.features], lr)
        self.surrogate_optimizer = torch.optim.Adam(self.surrogate.parameters(), lr)

    def train_surrogate(self, step_count):
        self.surrogate.requires_grad_(True)
        x = torch.cat([self.x, self.features.detach()])
        for _ in range(step_count):
            logits = self.surrogate(x, self.adjacency)[self.nodes]
            take_gradient_step(
                F.cross_entropy(logits, self.train.truth.labels), self.surrogate_optimizer
            )

    def train_features(self, step_count):
        self.surrogate.requires_grad_(False)
        labels, groups = self.train.truth.labels, self.train.truth.groups
        for _ in range(step_count):
            logits = self.surrogate(torch.cat([self.x, self.features]), self.adjacency)[self.nodes]
            mean_difference = logits[groups == 1].mean(0) - logits[groups == 0].mean(0)
            parity_loss = mean_difference.square().mean()
            opportunity_loss = 0
            for label in range(logits.shape[1]):
                group_1, group_0 = (
                    logits[(groups == group) & (labels == label), label] for group in (1, 0)
                )
                if len(group_1) and len(group_0):
                    opportunity_loss += (group_1.mean() - group_0.mean()) ** 2 / logits.shape[1]
            group_1, group_0 = (self.features[self.serves == group].mean(0) for group in (1, 0))
            feature_distance = (group_1 - group_0).square().mean()
            loss = (
                F.cross_entropy(logits, labels)
                - self.alpha * feature_distance
                - self.beta * (parity_loss + opportunity_loss)
            )
            take_gradient_step(loss, self.feature_optimizer)
            self.features.data.clamp_(*self.feature_range)
