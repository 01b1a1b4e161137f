"""GraphNorm (Cai et al.), folded into the linear maps that follow it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap
from ray_fair.nn.module import BatchedModule
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.sparse import map_distinct

_EPSILON = 1e-5


class GraphNorm(BatchedModule):
    """GraphNorm that never materializes the normalized input, so a sparse input stays sparse."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channel_count))
        self.mean_scale = nn.Parameter(torch.ones(channel_count))
        self.bias = nn.Parameter(torch.zeros(channel_count))

    def forward(
        self, x: Tensor | ConstantFeatures, nodes: NodeSet, weights: Sequence[Tensor]
    ) -> list[LinearMap]:
        """Return for each of `weights` the map from `x` to `normalize(x) @ weight`."""
        if isinstance(x, Tensor):
            mean, variance = _compute_moments(x[:, : nodes.counts[0]])
        else:
            mean, variance = x.nodes.compute_once(_stack_feature_moments)
        removed = self.mean_scale * mean
        scale = self.weight * (variance + (mean - removed).square() + _EPSILON).rsqrt()
        shift = (self.bias - scale * removed)[:, None]
        return [LinearMap(scale[..., None] * weight, (shift @ weight)[:, 0]) for weight in weights]


def _compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance over the rows of `x` (..., nodes, channels)."""
    mean = x.mean(-2, keepdim=True)
    centered = x - mean
    return mean.squeeze(-2), (centered * centered).mean(-2)


def _stack_feature_moments(nodes: NodeSet) -> tuple[Tensor, Tensor]:
    means, variances = zip(*map_distinct(_compute_feature_moments, nodes.graphs), strict=True)
    return torch.stack(means), torch.stack(variances)


def _compute_feature_moments(graph: GraphInput) -> tuple[Tensor, Tensor]:
    if isinstance(graph.features, np.ndarray):
        return _compute_moments(graph.dense_features)
    features = graph.features.astype(np.float64)
    mean = features.mean(axis=0)
    variance = (features * features).mean(axis=0) - mean**2
    return graph.backend.to_tensor(mean), graph.backend.to_tensor(variance)
