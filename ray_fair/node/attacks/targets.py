"""Selects the target nodes of an injection, and connects the injected nodes to them."""

from collections.abc import Sequence

import numpy as np

from ray_fair.core.errors import RunError
from ray_fair.node.attacks.params import count_fraction
from ray_fair.node.graph import Edit, Graph


def select_candidates(
    graph: Graph, pool: np.ndarray, scores: np.ndarray, k: float
) -> list[np.ndarray]:
    """For groups 0 and 1, return the fraction `k` of its `pool` nodes with the top `scores`."""
    group_pools = (pool[graph.sensitive[pool] == group] for group in (0, 1))
    return [
        nodes[np.argsort(-scores[nodes], kind="stable")[: count_fraction(k, len(nodes))]]
        for nodes in group_pools
    ]


def connect_injected_nodes(
    graph: Graph,
    candidates: Sequence[np.ndarray],
    node_count: int,
    degree: int,
    rng: np.random.Generator,
) -> Edit:
    """Return an edit that adds `node_count` nodes with zero features and `degree` edges each.

    The first half of the nodes sample their neighbours from `candidates[1]`, and the others from
    `candidates[0]`.

    Raises:
        RunError: If a group has fewer than `degree` candidates.
    """
    for group, group_candidates in enumerate(candidates):
        if len(group_candidates) < degree:
            raise RunError(
                f"Group {group} has {len(group_candidates)} candidate targets, fewer than the"
                f" degree of {degree}. Decrease degree, increase k or choose a larger pool."
            )
    target_groups = (np.arange(node_count) < node_count // 2).astype(np.int64)
    # Sorting makes the sample depend on the set of candidates, and not on their ranking.
    sorted_candidates = [np.sort(group_candidates) for group_candidates in candidates]
    targets = np.concatenate(
        [rng.choice(sorted_candidates[group], degree, replace=False) for group in target_groups]
    )
    injected = np.repeat(len(graph) + np.arange(node_count), degree)
    return Edit(
        added=np.stack([targets, injected], 1),
        features=np.zeros((node_count, graph.features.shape[1]), np.float32),
        serves=target_groups,
    )
