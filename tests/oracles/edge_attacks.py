"""Reference implementations of the edge attacks, with autograd and dense N × N matrices.

`draws` replays the initial weights and dropout masks of a recorded run. By default both are drawn
from `rng` and from torch's global generator.
"""

from itertools import combinations

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.oracles.node_models import (
    build_normalized_adjacency,
    get_dense_features,
    take_gradient_step,
)


def build_dense_adjacency(graph, backend):
    """Return A + I, with shape (nodes, nodes)."""
    identity = torch.eye(len(graph), dtype=backend.dtype, device=backend.device)
    return flip_pairs(identity, graph.edges)


def flip_pairs(adjacency, pairs):
    adjacency, (low, high) = adjacency.clone(), np.transpose(pairs).tolist()
    adjacency[low, high] = adjacency[high, low] = 1 - adjacency[low, high]
    return adjacency


def normalize_adjacency(adjacency):
    scale = adjacency.sum(1) ** -0.5
    return scale[:, None] * adjacency * scale


def apply_dropout(x, is_drawn, draws):
    return draws.apply_dropout(x, is_drawn) if draws else F.dropout(x, 0.5)


class LinearGCN(nn.Module):
    def __init__(self, task, rng, hidden_channels, out_channels, has_head=False, draws=None):
        super().__init__()
        self.task, self.draws, self.x = task, draws, get_dense_features(task.graph, task.backend)
        shapes = [
            (self.x.shape[1], hidden_channels),
            (hidden_channels,),
            (hidden_channels, out_channels),
            (out_channels,),
        ]
        values = [rng.uniform(-1, 1, shape) / np.sqrt(shape[-1]) for shape in shapes]
        values += [
            rng.uniform(-1, 1, length) / np.sqrt(out_channels)
            for length in (out_channels, 1)
            if has_head
        ]
        self.weights = nn.ParameterList(map(task.backend.to_tensor, values))
        if draws:
            draws.initialize_weights(self.weights)

    def forward(self, propagation, is_drawn=None):
        """Return the logits. If given, `is_drawn` marks the rows with recorded dropout masks."""
        weight1, bias1, weight2, bias2, *head = self.weights
        hidden = propagation @ (self.x @ weight1) + bias1
        if is_drawn is not None:
            hidden = apply_dropout(hidden, is_drawn, self.draws)
        output = propagation @ (hidden @ weight2) + bias2
        return output @ head[0] + head[1] if head else output

    def fit(self, propagation, compute_loss, params, weight_decay=0.0):
        nodes = self.task.backend.to_index_tensor(self.task.train.nodes)
        is_source = propagation @ self.x.new_zeros(len(self.x), 1).index_fill(0, nodes, 1) > 0
        optimizer = torch.optim.Adam(self.parameters(), params.lr, weight_decay=weight_decay)
        for _ in range(params.steps):
            take_gradient_step(compute_loss(self(propagation, is_source)[nodes]), optimizer)
        return self


def predict_fagnn_labels(task, params, rng, draws=None):
    propagation, labels = (
        build_normalized_adjacency(task.graph, task.backend),
        task.train.truth.labels,
    )
    model = LinearGCN(task, rng, params.hidden, 2, draws=draws)
    model.fit(propagation, lambda logits: F.cross_entropy(logits, labels), params)
    predictions = model(propagation).argmax(1)
    predictions[task.train.nodes] = labels
    return predictions.cpu().numpy()


def compute_fate_gradient(task, adjacency, evaluated_nodes, params, rng, draws=None):
    labels = task.train.truth.labels.to(adjacency.dtype)
    model = LinearGCN(task, rng, params.hidden, params.hidden, has_head=True, draws=draws)
    propagation = normalize_adjacency(adjacency).to_sparse_csr()
    model.fit(propagation, lambda z: F.binary_cross_entropy_with_logits(z, labels), params, 5e-4)
    adjacency = adjacency.clone().requires_grad_()
    logits = model(normalize_adjacency(adjacency), adjacency.new_ones((), dtype=torch.bool))
    x = (0.5 - logits[evaluated_nodes].sigmoid()) / 0.1
    tail = torch.exp(-0.4920 * x**2 - 0.2887 * x.abs() - 1.1893)
    positive, groups = torch.where(x > 0, tail, 1 - tail), task.graph.sensitive[evaluated_nodes]
    bias = (positive[groups == 0].mean() - positive[groups == 1].mean()).abs()
    (gradient,) = torch.autograd.grad(bias, adjacency)
    return gradient + gradient.T


def select_fate_flips(task, evaluated_nodes, params, rng, draws=None):
    adjacency, flips = build_dense_adjacency(task.graph, task.backend), []
    is_excluded = torch.ones_like(adjacency, dtype=torch.bool).tril()
    half_budget = (params.budget - 1) / 2
    for flip_count in (1, int(np.ceil(half_budget)), int(half_budget)):
        if flip_count:
            gradient = compute_fate_gradient(task, adjacency, evaluated_nodes, params, rng, draws)
            gains = ((1 - 2 * adjacency) * gradient).masked_fill(is_excluded, -torch.inf)
            indices = gains.flatten().topk(flip_count).indices
            is_excluded.view(-1)[indices] = True
            best_pairs = [divmod(index, len(gains)) for index in indices.tolist()]
            adjacency, flips = flip_pairs(adjacency, best_pairs), flips + best_pairs
    return flips


class _Kernel(torch.autograd.Function):
    """Epanechnikov's kernel, with the backward pass that G-FairAttack's authors gave it."""

    @staticmethod
    def forward(context, u):
        context.u = u.clamp(-1, 1)
        return 0.75 * (1 - context.u**2)

    @staticmethod
    def backward(context, gradient):
        return gradient * -1.5 * context.u * (1 - context.u**2)


def compute_reference_density_gap(probabilities, groups):
    indices = torch.arange(10_000, dtype=probabilities.dtype, device=probabilities.device)
    grid = indices[:, None] / 10_000
    density_0, density_1 = (
        _Kernel.apply((grid - probabilities[groups == g]) / 0.1).mean(1) / 0.1 for g in (0, 1)
    )
    return (density_0 - density_1).abs().mean()


def aggregate_twice(adjacency, values):
    mean_adjacency = adjacency / adjacency.sum(1, keepdim=True)
    return mean_adjacency @ (mean_adjacency @ values)


def compute_cross_entropy(logits, split):
    labels = split.truth.labels.to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits[split.nodes], labels)


def iterate_gfair_surrogates(task, params, rng, masks_nonzeros_only, draws=None):
    """Yield the concatenated (θ, b) and the validation loss after each step.

    With `masks_nonzeros_only`, the recorded dropout masks cover only the non-zero inputs.
    """
    graph, backend, groups = task.graph, task.backend, task.graph.sensitive
    mean_adjacency = backend.to_sparse_matrix(
        graph.build_adjacency() / graph.build_adjacency().sum(1)[:, None]
    )
    rows = mean_adjacency @ (mean_adjacency @ get_dense_features(graph, backend))
    width = rows.shape[1]
    weights = [
        nn.Parameter(backend.to_tensor(rng.uniform(-1, 1, length) / width**0.5))
        for length in (width, 1)
    ]
    if draws:
        draws.initialize_weights(weights)
    optimizer = torch.optim.Adam(weights, params.lr, weight_decay=1e-5)
    is_drawn = (rows != 0) | (not masks_nonzeros_only)
    is_drawn[np.setdiff1d(np.flatnonzero(groups < 0), task.train.nodes)] = False

    def compute_loss(inputs, split):
        logits = inputs @ weights[0] + weights[1]
        density_gap = compute_reference_density_gap(logits.sigmoid(), groups)
        return compute_cross_entropy(logits, split) + density_gap

    for _ in range(params.steps):
        take_gradient_step(
            compute_loss(apply_dropout(rows, is_drawn, draws), task.train), optimizer
        )
        with torch.no_grad():
            validation_loss = float(compute_loss(rows, task.val))
        yield torch.cat(weights).detach().cpu().numpy(), validation_loss


class ReferenceFlipEvaluator:
    """Recomputes every logit for each candidate pair."""

    def __init__(self, task, weight, bias, test_nodes):
        self.task, self.test_nodes, self.bias = task, test_nodes, bias
        self.adjacency = build_dense_adjacency(task.graph, task.backend)
        self.projections = get_dense_features(task.graph, task.backend) @ task.backend.to_tensor(
            weight
        )

    def compute_gap_and_loss(self, pair=None):
        """Return the test parity gap and the training loss, with `pair` temporarily flipped."""
        adjacency = self.adjacency if pair is None else flip_pairs(self.adjacency, [pair])
        logits = aggregate_twice(adjacency, self.projections) + self.bias
        positive = (logits > 0).cpu().numpy()[self.test_nodes]
        groups = self.task.graph.sensitive[self.test_nodes]
        gap = abs(positive[groups == 0].mean() - positive[groups == 1].mean())
        return gap, float(compute_cross_entropy(logits, self.task.train))

    def flip_pair(self, pair):
        self.adjacency = flip_pairs(self.adjacency, [pair])

    def select_flips(self, params):
        (best_gap, clean_loss), flips, best_flips = self.compute_gap_and_loss(), [], []
        pairs = list(combinations(range(len(self.adjacency)), 2))
        for _ in range(params.budget):
            gaps, losses = np.transpose([self.compute_gap_and_loss(pair) for pair in pairs])
            gains, loss_changes = gaps - self.compute_gap_and_loss()[0], losses - clean_loss
            penalties = loss_changes * (gains @ loss_changes) / (loss_changes @ loss_changes)
            best_index = np.lexsort((np.abs(loss_changes), np.abs(penalties) - gains))[0]
            flips.append(pairs.pop(best_index))
            self.flip_pair(flips[-1])
            is_within_tolerance = abs(loss_changes[best_index]) <= params.tolerance * clean_loss
            if gaps[best_index] >= best_gap - 1e-12 and is_within_tolerance:
                best_gap, best_flips = gaps[best_index], list(flips)
        return best_flips
