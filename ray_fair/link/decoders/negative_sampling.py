"""Uniform negative pairs, drawn on the device with static shapes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ray_fair.nn.nodes import NodeSet
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.random import RunGenerators
from ray_fair.nn.sparse import map_distinct

# Spacings are summed in fixed point, which is exact and so independent of the batch.
_FIXED_POINT_SCALE = 2.0**30


class NegativeSampler:
    """Draws unordered pairs of distinct nodes uniformly, with replacement, outside `excluded`.

    The pair u < v has index v(v − 1)/2 + u. A draw is a rank among the allowed indices, which a
    binary search maps to its index, so no draw is rejected.

    Args:
        excluded: For each run, equally many distinct pairs, with the lower node first.
        nodes: All nodes of each run's graph.
    """

    def __init__(self, excluded: Sequence[np.ndarray], nodes: NodeSet) -> None:
        lower, upper = torch.stack(map_distinct(nodes.backend.to_index_tensor, excluded)).unbind(-1)
        indices = (_count_pairs(upper) + lower).sort().values
        run_count, excluded_count = indices.shape
        # For each excluded index, the number of allowed indices below it.
        self._ranks = indices - torch.arange(excluded_count, device=indices.device)
        self._allowed_count = nodes.counts[0] * (nodes.counts[0] - 1) // 2 - excluded_count
        self._offsets = torch.arange(run_count, device=indices.device)[:, None] * nodes.size
        self._shape = run_count * nodes.size, run_count * nodes.size

    def draw_pairs(self, generators: RunGenerators, pair_count: int) -> SparsityPattern:
        """Return `pair_count` pairs for each run, as the entries of a block-diagonal matrix."""
        ranks = _draw_sorted_integers(generators, pair_count, self._allowed_count)
        indices = ranks + torch.searchsorted(self._ranks, ranks, right=True)
        upper = indices.double().mul_(2).add_(0.25).sqrt_().add_(0.5).long()
        lower = indices - _count_pairs(upper)
        rows, columns = ((nodes + self._offsets).flatten() for nodes in (upper, lower))
        return SparsityPattern(rows, columns, self._shape)


def _count_pairs(node_counts: Tensor) -> Tensor:
    return node_counts * (node_counts - 1) >> 1


def _draw_sorted_integers(generators: RunGenerators, sample_count: int, stop: int) -> Tensor:
    """Return (runs, `sample_count`) independent uniform integers in [0, `stop`), rows sorted.

    The normalized partial sums of `sample_count + 1` exponential spacings are distributed as
    sorted uniform values, so no sort is needed.
    """
    uniform = generators.draw_uniform(sample_count + 1).double()
    spacings = (1 - uniform).log_().mul_(-_FIXED_POINT_SCALE).long()
    # A GPU scans one long vector much faster than a few long rows.
    sums = spacings.flatten().cumsum(0).view_as(spacings)
    positions = (sums - (sums[:, :1] - spacings[:, :1])).double()
    return (positions[:, :-1] * (stop / positions[:, -1:])).long().clamp_(max=stop - 1)
