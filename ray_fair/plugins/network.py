"""The base class of a user's decoder that is not a plain PyG module."""

from typing import Any

import numpy as np
from torch import Tensor, nn


class Network(nn.Module):
    """`network(network.first())` gives each node a state. A pair's logit is their dot product."""

    def first(self) -> Any:
        """Return what the training and evaluation passes share. It is computed once per epoch."""
        raise NotImplementedError

    def train_on(self, arcs: np.ndarray) -> None:
        """Restrict later training passes to the messages `arcs`, with rows (target, source)."""

    def penalty(self, states: Tensor, rng: np.random.Generator) -> Tensor | float:
        """Return the term that the training pass which computed `states` adds to the loss."""
        return 0.0
