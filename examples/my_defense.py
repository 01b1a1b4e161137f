"""A defense: --set defense=examples/my_defense.py:prune_dissimilar_edges"""

import numpy as np
from torch.nn.functional import cosine_similarity

from ray_fair.own import Edit, Protection, Task, tensors


def prune_dissimilar_edges(task: Task, fraction: float = 0.1) -> Protection:
    """Remove the edges whose endpoints have the least similar features."""
    x, _ = tensors(task.graph, task.backend)
    edges = task.graph.edges
    similarity = cosine_similarity(x[edges[:, 0]], x[edges[:, 1]]).cpu().numpy()
    removed_indices = np.argsort(similarity, kind="stable")[: int(fraction * len(edges))]
    return Protection(edit=Edit(removed=edges[removed_indices]))
