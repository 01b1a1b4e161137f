"""The logits of fixed node pairs, and the result of training a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ray_fair.nn.nodes import NodeSet
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.sparse import map_distinct


@dataclass(frozen=True)
class HeldOutLogits:
    """Logits of the validation and test pairs."""

    val: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, kw_only=True)
class DecoderResult:
    """The logits and per-epoch curves of a trained decoder."""

    best: HeldOutLogits
    """The logits at the epoch that `decoder.selection` selects."""
    last: HeldOutLogits
    """The logits at the last epoch."""
    curves: dict[str, list[float]] = field(default_factory=dict)


class PairScorer:
    """Scores `pairs[run]`, of shape (pair count, 2), with that run's states over `nodes`."""

    def __init__(self, pairs: Sequence[np.ndarray], nodes: NodeSet) -> None:
        endpoints = torch.stack(map_distinct(nodes.backend.to_index_tensor, pairs))
        offsets = torch.arange(len(endpoints), device=endpoints.device)[:, None, None] * nodes.size
        rows, columns = (endpoints + offsets).flatten(0, 1).unbind(1)
        rows, order = rows.sort(stable=True)
        self._pattern = SparsityPattern(rows, columns[order], (len(endpoints) * nodes.size,) * 2)
        self._positions = order.argsort()

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the dot products of the pairs' states, with shape (runs, pair count)."""
        dot_products = self._pattern.compute_dot_products(states, states)
        return dot_products.index_select(0, self._positions).view(len(states), -1)
