"""Incremental evaluation of edge flips on G-FairAttack's fixed surrogate.

With S = D⁻¹(A + I), projections t = Xθ and means μ = St, the logits are z = Sμ + b. Flipping (u, v)
changes μ only at u and v, so it changes z only at those nodes and their neighbours.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ray_fair.node.attacks.gfair.surrogate import build_mean_adjacency
from ray_fair.node.graph import Graph, compute_membership_mask
from ray_fair.node.task import NodeSplit


def _compute_node_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the binary cross-entropy of each of `logits`."""
    return np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - labels * logits


@dataclass(frozen=True)
class _FlipEffects:
    """The effects of independent flips. Arrays have shape (flips, 2), one column per endpoint."""

    pairs: np.ndarray
    signs: np.ndarray
    """Shape (flips,): 1 if the flip adds an edge, and −1 if it removes one."""
    new_degrees: np.ndarray
    mean_changes: np.ndarray
    """The change of μ at the endpoint."""
    sum_changes: np.ndarray
    """The change of the sum of μ over the endpoint's neighbourhood."""


class LogitTracker:
    """Maintains the logits of a subset of the nodes while edges are flipped.

    Attributes:
        nodes: The indices of the tracked nodes.
        logits: Their current logits, with shape (tracked nodes,).
        neighbours: The current adjacency without self-loops, with shape (nodes, tracked nodes).
    """

    def __init__(
        self, nodes: np.ndarray, adjacency: sparse.csr_array, logits: np.ndarray, bias: float
    ) -> None:
        self.nodes, self.logits, self._bias = nodes, logits[nodes], bias
        self._node_to_index = np.full(len(logits), -1)
        self._node_to_index[nodes] = np.arange(len(nodes))
        self.neighbours = sparse.csr_array(adjacency[:, nodes])

    def compute_updates(self, effects: _FlipEffects, degrees: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return (flip index, index into `nodes`, new logit) for each logit that a flip changes."""
        flip_count = len(effects.pairs)
        row_offsets = np.arange(0, 2 * flip_count + 1, 2)
        entries = effects.mean_changes.ravel(), effects.pairs.ravel(), row_offsets
        propagated = sparse.csr_array(entries, shape=(flip_count, len(degrees))) @ self.neighbours
        flip_indices = np.repeat(np.arange(flip_count), np.diff(propagated.indptr))
        indices = propagated.indices
        endpoints = self._node_to_index[effects.pairs]
        logits = self.logits[indices] + propagated.data / degrees[self.nodes][indices]
        if (effects.signs < 0).any():
            # The endpoints of a removed edge are each other's neighbours, but are updated below.
            mask = (indices != endpoints[:, 0][flip_indices]) & (
                indices != endpoints[:, 1][flip_indices]
            )
            flip_indices, indices, logits = flip_indices[mask], indices[mask], logits[mask]

        tracked = np.flatnonzero(endpoints >= 0)
        endpoint_flips, endpoint_indices = tracked // 2, endpoints.ravel()[tracked]
        old_logits, signs = self.logits[endpoint_indices], effects.signs[endpoint_flips]
        changes = effects.sum_changes.ravel()[tracked] - signs * (old_logits - self._bias)
        endpoint_logits = old_logits + changes / effects.new_degrees.ravel()[tracked]
        return (
            np.append(flip_indices, endpoint_flips),
            np.append(indices, endpoint_indices),
            np.append(logits, endpoint_logits),
        )

    def apply_flip(self, effects: _FlipEffects, degrees: np.ndarray) -> None:
        """Update `logits` and `neighbours` for a single flip. `degrees` precede the flip."""
        _, indices, logits = self.compute_updates(effects, degrees)
        self.logits[indices] = logits
        rows = effects.pairs[0]
        columns = self._node_to_index[rows[::-1]]
        if (is_tracked := columns >= 0).any():
            values = np.repeat(effects.signs, is_tracked.sum())
            entries = values, (rows[is_tracked], columns[is_tracked])
            self.neighbours += sparse.csr_array(entries, shape=self.neighbours.shape)


class FlipEvaluator:
    """Tracks the surrogate's test parity gap and training loss. A pair may be flipped only once.

    Args:
        graph: The clean graph.
        weight: The surrogate's θ, with shape (features,).
        bias: The surrogate's b.
        train: The training nodes and their labels.
        test_nodes: The indices of the test nodes, which must include both groups.
    """

    def __init__(
        self,
        graph: Graph,
        weight: np.ndarray,
        bias: float,
        train: NodeSplit,
        test_nodes: np.ndarray,
    ) -> None:
        mean_adjacency = build_mean_adjacency(graph)
        self.node_count, self.bias = len(graph), bias
        self.projections = graph.features @ weight.astype(np.float64)
        self.means = mean_adjacency @ self.projections
        self.degrees = np.diff(mean_adjacency.indptr).astype(np.float64)
        self.clean_adjacency = graph.build_adjacency() - sparse.eye_array(
            self.node_count, format="csr"
        )
        self._edge_keys = np.sort(graph.edges @ (self.node_count, 1))

        logits = mean_adjacency @ self.means + self.bias
        self.train = LogitTracker(train.nodes, self.clean_adjacency, logits, self.bias)
        self.test = LogitTracker(test_nodes, self.clean_adjacency, logits, self.bias)
        self._labels = train.truth.labels.numpy()
        in_group_0, in_group_1 = (graph.sensitive[test_nodes] == group for group in (0, 1))
        group_0_size, group_1_size = float(in_group_0.sum()), float(in_group_1.sum())
        # Integer weights over a common denominator make equal gaps compare exactly equal.
        self.gap_weights = in_group_0 * group_1_size - in_group_1 * group_0_size
        self._gap_denominator = group_0_size * group_1_size

    def compute_gap_numerator(self) -> float:
        """Return the unnormalized signed gap: positive if group 0 has the higher positive rate."""
        return float(self.gap_weights @ (self.test.logits > 0))

    def compute_gap(self) -> float:
        """Return the current statistical parity gap on the test nodes."""
        return abs(self.compute_gap_numerator()) / self._gap_denominator

    def compute_loss(self) -> float:
        """Return the current mean cross-entropy on the training nodes."""
        return float(_compute_node_losses(self.train.logits, self._labels).mean())

    def evaluate_flips(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gap and the loss that flipping each of `pairs` alone would give.

        `pairs` has shape (pairs, 2) with u < v, and contains no pair that is already flipped.
        """
        effects, flip_count = self._compute_effects(pairs), len(pairs)
        flip_indices, indices, logits = self.test.compute_updates(effects, self.degrees)
        changed = np.flatnonzero((logits > 0) != (self.test.logits > 0)[indices])
        gap_changes = self.gap_weights[indices[changed]] * np.where(logits[changed] > 0, 1, -1)
        numerators = self.compute_gap_numerator() + np.bincount(
            flip_indices[changed], gap_changes, flip_count
        )

        flip_indices, indices, logits = self.train.compute_updates(effects, self.degrees)
        old_losses = _compute_node_losses(self.train.logits, self._labels)
        loss_changes = _compute_node_losses(logits, self._labels[indices]) - old_losses[indices]
        loss_change_sums = np.bincount(flip_indices, loss_changes, flip_count)
        losses = old_losses.mean() + loss_change_sums / len(old_losses)
        return np.abs(numerators) / self._gap_denominator, losses

    def flip_pair(self, pair: np.ndarray) -> None:
        """Add the edge `pair` (u < v) if it is absent, and otherwise remove it."""
        effects = self._compute_effects(pair[None])
        self.train.apply_flip(effects, self.degrees)
        self.test.apply_flip(effects, self.degrees)
        self.means[pair] += effects.mean_changes[0]
        self.degrees[pair] = effects.new_degrees[0]

    def _compute_effects(self, pairs: np.ndarray) -> _FlipEffects:
        signs = np.where(
            compute_membership_mask(pairs @ (self.node_count, 1), self._edge_keys), -1.0, 1.0
        )
        sign_column, means = signs[:, None], self.means[pairs]
        new_degrees = self.degrees[pairs] + sign_column
        mean_changes = sign_column * (self.projections[pairs[:, ::-1]] - means) / new_degrees
        messages = np.where(sign_column > 0, means + mean_changes, -means)[:, ::-1]
        return _FlipEffects(pairs, signs, new_degrees, mean_changes, mean_changes + messages)
