"""The linear layer, and composition of linear maps without materializing intermediate outputs."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ray_fair.nn.features import Projectable
from ray_fair.nn.matmul import matmul
from ray_fair.nn.module import BatchedModule

_MIN_PRUNED_ROWS = 2048
# Pruning recomputes the active units, which is faster only up to this fraction of the layer.
_MAX_ACTIVE_FRACTION = 0.75
_UNIT_MULTIPLE = 8

type FeatureMatrix = Tensor | Projectable
"""A matrix of shape (runs, nodes, channels)."""


class LinearMap(NamedTuple):
    """The function `x @ weight + bias`.

    Attributes:
        weight: Shape (runs, in_channels, out_channels).
        bias: Shape (runs, out_channels), or None.
    """

    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: FeatureMatrix) -> Tensor:
        if not isinstance(x, Tensor):
            return x.project(self.weight, self.bias)
        return add_bias(matmul(x, self.weight), self.bias)

    def compose(self, next_map: LinearMap | None) -> LinearMap:
        """Return the map `next_map(self(x))`, which is differentiable in the weights of both."""
        if next_map is None:
            return self
        bias = next_map.bias if self.bias is None else next_map(self.bias[:, None])[:, 0]
        return LinearMap(matmul(self.weight, next_map.weight), bias)

    def subtract_first_output(self) -> LinearMap:
        """Return the map to outputs 1, 2, ... minus output 0.

        Softmax is shift-invariant, so a classifier needs one column fewer than it has classes.
        `prepend_zero_logit` restores column 0.
        """
        return self.transform(lambda values: values[..., 1:] - values[..., :1])

    def detach(self) -> LinearMap:
        """Return the same map, detached from the autograd graph."""
        return self.transform(Tensor.detach)

    def transform(self, function: Callable[[Tensor], Tensor]) -> LinearMap:
        """Return the map with `function` applied to its weight and to its bias."""
        return LinearMap(function(self.weight), None if self.bias is None else function(self.bias))


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x + bias`, for shapes (runs, nodes, channels) and (runs, channels)."""
    return x if bias is None else x + bias[:, None]


def prepend_zero_logit(logits: Tensor) -> Tensor:
    """Return logits of shape (runs, nodes, classes), given those relative to class 0."""
    return pad(logits.mT, (0, 0, 1, 0)).mT


def concatenate_maps(*maps: LinearMap) -> LinearMap:
    """Return the map to the concatenated outputs of `maps`. All or none must have a bias."""
    biases = [linear_map.bias for linear_map in maps if linear_map.bias is not None]
    weight = torch.cat([linear_map.weight for linear_map in maps], -1)
    return LinearMap(weight, torch.cat(biases, -1) if biases else None)


def apply_relu_layer(
    x: FeatureMatrix, linear: LinearMap, next_map: LinearMap
) -> tuple[Tensor, LinearMap]:
    """Return `relu(linear(x))` and `next_map`, both without the dead ReLU units.

    A dead unit is 0 on every row of every run, so it affects no output and no gradient. Weight
    decay produces many. Finding them synchronizes with the host, so they are pruned only on a CPU,
    and only if `x` has at least `_MIN_PRUNED_ROWS` rows.
    """
    hidden = linear(x)
    if hidden.is_cpu and hidden.shape[1] >= _MIN_PRUNED_ROWS:
        is_dead = hidden.detach().amax(1).amax(0) <= 0
        unit_count = _UNIT_MULTIPLE * max(1, math.ceil(int((~is_dead).sum()) / _UNIT_MULTIPLE))
        if unit_count <= _MAX_ACTIVE_FRACTION * len(is_dead):
            units = is_dead.argsort(stable=True)[:unit_count]
            hidden = linear.transform(lambda values: values.index_select(-1, units))(x)
            next_map = next_map._replace(weight=next_map.weight.index_select(1, units))
    return hidden.relu(), next_map


class Linear(BatchedModule):
    """A linear layer, initialized like `torch.nn.Linear`, with the transposed weight layout."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        bound = in_channels**-0.5
        self.weight = nn.Parameter(torch.empty(in_channels, out_channels).uniform_(-bound, bound))
        self.bias = (
            nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None
        )

    def get_map(self) -> LinearMap:
        """Return the weight and the bias as a `LinearMap`."""
        return LinearMap(self.weight, self.bias)

    def forward(self, x: FeatureMatrix) -> Tensor:
        """Map `x` from shape (runs, nodes, in_channels) to (runs, nodes, out_channels)."""
        return self.get_map()(x)


def get_layer_shapes(
    in_channels: int, hidden: int, out_channels: int, layer_count: int
) -> list[tuple[int, int]]:
    """Return (input width, output width) of `layer_count` layers with hidden width `hidden`."""
    return list(pairwise([in_channels, *[hidden] * (layer_count - 1), out_channels]))
