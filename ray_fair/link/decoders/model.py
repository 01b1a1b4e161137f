"""The base class of the decoders, and their input features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import FeatureMatrix
from ray_fair.nn.module import BatchedModule


class LinkDecoder(BatchedModule):
    """Computes node states, whose dot products are the logits of the pairs.

    A subclass defines `forward(x: EpochFeatures, graph: TrainingGraph)`, which returns states of
    shape (runs, nodes, channels).
    """

    def compute_penalty(self, states: Tensor, graph: TrainingGraph) -> Tensor | float:
        """Return each run's additional loss, for the training pass that computed `states`."""
        return 0.0


class EpochFeatures:
    """The input of one epoch, with a cache that its validation and training passes share.

    Args:
        constant: The embeddings of all nodes.
        is_graph_shared: Whether both passes get the same graph.
    """

    def __init__(self, constant: ConstantFeatures, *, is_graph_shared: bool) -> None:
        self.constant, self._is_graph_shared = constant, is_graph_shared
        self._is_grad_enabled = torch.is_grad_enabled()
        self._results: dict[Any, Any] = {}

    def compute_once[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, which must be equal in training and evaluation mode."""
        if (function, arguments) not in self._results:
            with torch.set_grad_enabled(self._is_grad_enabled):
                self._results[function, arguments] = function(*arguments)
        return self._results[function, arguments]

    def project(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.compute_once(self.constant.project, weight, bias)

    def apply_layer(
        self, layer: Callable[[FeatureMatrix, TrainingGraph], Tensor], graph: TrainingGraph
    ) -> Tensor:
        """Return `layer(self, graph)`. On different graphs the passes share the projection only."""
        if self._is_graph_shared:
            return self.compute_once(layer, self.constant, graph)
        return layer(self, graph)
