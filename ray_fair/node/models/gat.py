"""GAT (Veličković et al. 2018) with one head, on the receptive field of the nodes asked for."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import stream
from ray_fair.nn.backend import Backend
from ray_fair.node.graph import Graph
from ray_fair.node.models.attention import Layer, elu_times, initial_layer, receptive_field
from ray_fair.node.models.fit import Diverged, Fit, one_by_one
from ray_fair.node.models.params import LayeredParams
from ray_fair.node.models.plain import Forward, train_plain
from ray_fair.node.models.stack import layer_shapes
from ray_fair.node.task import Task


def _network(backend: Backend, graph: Graph, nodes: np.ndarray, layers: int) -> Forward:
    inputs, hops = receptive_field(graph, nodes, layers, backend)

    def forward(weights: Sequence[Tensor]) -> Tensor:
        parts = [Layer.of(weight) for weight in weights]
        states = hops[0].through(inputs.__matmul__, parts[0])
        for hop, (before, layer) in zip(hops[1:], pairwise(parts), strict=True):
            states = hop.of_scored(elu_times(states, before.bias, layer.scored()))
        return states + parts[-1].bias

    return forward


@one_by_one
def train(task: Task, params: LayeredParams, seed: int, protocol: Protocol) -> Fit | Diverged:
    rng, shapes = stream(seed, "victim"), layer_shapes(task, params.hidden, params.layers)
    weights = [task.backend.tensor(initial_layer(rng, *shape)) for shape in shapes]
    return train_plain(task, partial(_network, task.backend), weights, params, protocol)
