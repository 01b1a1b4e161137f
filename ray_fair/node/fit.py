"""The result of training a node model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ray_fair.node.graph import Graph


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """A training result: the model at its selected epoch."""

    logits: Callable[[Graph, np.ndarray], Tensor]
    """Maps any graph and an array of its node indices to logits of shape (nodes, classes)."""
    hidden: Callable[[Graph, np.ndarray], Tensor] | None = None
    """Maps the same arguments to the last hidden layer's pre-activations, if there is one."""
    epoch: int
    """The selected zero-based epoch."""
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For each metric name, one value per epoch."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Messages by name, which are recorded with the run."""


@dataclass(frozen=True)
class Diverged:
    """The result of a training whose loss or outputs became NaN or infinite."""

    epoch: int
    """The first zero-based epoch with a non-finite value."""
