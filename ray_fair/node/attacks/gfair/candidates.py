"""Proposes about 10,000 node pairs as candidates for G-FairAttack's next flip.

A new edge changes the logits of a node and its neighbours most when the other endpoint has an
extreme projection or neighbourhood mean. Such endpoints are the *destinations*. The *sources* are
the nodes for which that edge could change a test prediction. The candidates are all source to
destination pairs, all pairs of sources, and the existing edges of the sources.
"""

import numpy as np

from ray_fair.node.attacks.gfair.flips import FlipEvaluator

_SOURCES_PER_DIRECTION = 48
_DESTINATIONS_PER_RANKING = 16
_MAX_SAMPLED_RANK = 512
_RANDOM_PAIR_COUNT = 1024


def sample_random_pairs(node_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return uniformly sampled pairs of shape (1024, 2), which may repeat or be self-loops."""
    return rng.integers(node_count, size=(_RANDOM_PAIR_COUNT, 2))


def propose_pairs(evaluator: FlipEvaluator, rng: np.random.Generator) -> np.ndarray:
    """Return unordered candidate pairs of shape (pairs, 2), which may repeat earlier flips."""
    projections, means, degrees = evaluator.projections, evaluator.means, evaluator.degrees
    rankings = projections, means, means * degrees / (degrees + 1) + projections / 3
    source_sets, pairs = [], []
    for direction in (1, -1):
        destinations = np.concatenate(
            [
                _sample_top_indices(direction * values, _DESTINATIONS_PER_RANKING, rng)
                for values in rankings
            ]
        )
        nodes, scores = _score_sources(evaluator, destinations, direction)
        # Scores are multiples of 0.5, so this noise only breaks ties.
        noisy_scores = scores + rng.random(len(nodes)) / 2
        source_sets.append(nodes[_sample_top_indices(noisy_scores, _SOURCES_PER_DIRECTION, rng)])
        pairs.append(_list_all_pairs(source_sets[-1], destinations))
    sources = np.concatenate(source_sets)
    edges = evaluator.clean_adjacency[sources].tocoo()
    removals = np.stack([sources[edges.row], edges.col], 1)
    return np.concatenate([*pairs, _list_all_pairs(sources, sources), removals])


def _score_sources(
    evaluator: FlipEvaluator, destinations: np.ndarray, direction: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes whose edge to a destination could change a prediction, and their scores.

    A score estimates the resulting unnormalized gap, assuming the most extreme projection and
    mean of all `destinations`, in `direction` (1 or −1). Prediction changes that decrease the gap
    have weight 0.5, because a less extreme destination may avoid them.
    """
    test, degrees, means = evaluator.test, evaluator.degrees, evaluator.means
    projections = evaluator.projections
    reduce_extreme = np.max if direction > 0 else np.min
    mean_changes = (reduce_extreme(projections[destinations]) - means) / (degrees + 1)
    edges = test.neighbours.tocoo()
    thresholds = (-test.logits * degrees[test.nodes])[edges.col]
    changed_edges = np.flatnonzero((mean_changes[edges.row] > thresholds) != (thresholds < 0))

    old_means, new_degrees = means[destinations, None], degrees[destinations, None] + 1
    messages = reduce_extreme(old_means + (projections[test.nodes] - old_means) / new_degrees, 0)
    sums = degrees[test.nodes] * test.logits + mean_changes[test.nodes] + messages + evaluator.bias
    changed_endpoints = np.flatnonzero((sums > 0) != (test.logits > 0))

    sources, source_indices = np.unique(
        np.append(edges.row[changed_edges], test.nodes[changed_endpoints]), return_inverse=True
    )
    test_indices = np.append(edges.col[changed_edges], changed_endpoints)
    signs = np.where(test.logits[test_indices] > 0, -1, 1)
    gap_changes = evaluator.gap_weights[test_indices] * signs
    increase, decrease = (
        np.bincount(source_indices, np.maximum(sign * gap_changes, 0)) for sign in (1, -1)
    )
    gap = evaluator.compute_gap_numerator()
    return sources, np.maximum(gap + increase - decrease / 2, -gap + decrease - increase / 2)


def _sample_top_indices(
    values: np.ndarray, sample_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `sample_count` indices: half of the top `values`, and half log-uniform in rank."""
    if len(values) <= sample_count:
        return np.arange(len(values))
    max_rank, top_count = min(_MAX_SAMPLED_RANK, len(values)), sample_count // 2
    eligible = np.flatnonzero(values >= np.partition(values, -max_rank)[-max_rank])
    ranked = eligible[np.argsort(-values[eligible], kind="stable")]
    sampled_ranks = top_count * (max_rank / top_count) ** rng.random(sample_count - top_count)
    return np.append(ranked[:top_count], ranked[sampled_ranks.astype(np.intp)])


def _list_all_pairs(first_nodes: np.ndarray, second_nodes: np.ndarray) -> np.ndarray:
    return np.stack(
        [np.repeat(first_nodes, len(second_nodes)), np.tile(second_nodes, len(first_nodes))], 1
    )
