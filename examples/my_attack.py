"""An attack: --set attack=examples/my_attack.py:remove_inter_group_edges"""

import numpy as np

from ray_fair.own import Edit, Task


def remove_inter_group_edges(task: Task, rng: np.random.Generator, fraction: float = 0.5) -> Edit:
    """Remove a random fraction of the edges between groups."""
    edges = task.graph.edges
    source_groups, target_groups = task.graph.sensitive[edges.T]
    has_known_groups = (source_groups >= 0) & (target_groups >= 0)
    candidates = edges[has_known_groups & (source_groups != target_groups)]
    return Edit(removed=rng.permutation(candidates)[: int(fraction * len(candidates))])
