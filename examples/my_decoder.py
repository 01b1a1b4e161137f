"""A decoder with a custom loss: --set decoder=examples/my_decoder.py:MeanAlignedDecoder"""

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.own import Network


class MeanAlignedDecoder(Network):
    """A linear map of the embeddings, with a penalty on the distance between group means."""

    def __init__(
        self, features: Tensor, sensitive: np.ndarray, hidden: int = 64, penalty_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.features, self.penalty_weight = features, penalty_weight
        self.group_nodes = [np.flatnonzero(sensitive == g) for g in np.unique(sensitive) if g >= 0]
        self.linear = nn.Linear(features.shape[1], hidden)

    def first(self) -> Tensor:
        return self.linear(self.features)

    def forward(self, first: Tensor) -> Tensor:
        return first

    def penalty(self, states: Tensor, rng: np.random.Generator) -> Tensor:
        means = torch.stack([states[nodes].mean(0) for nodes in self.group_nodes])
        return self.penalty_weight * (means - means.mean(0)).square().sum()
