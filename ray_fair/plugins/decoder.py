"""A user's decoder: a `Network`, or a PyG module whose outputs are node embeddings."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.errors import InputError, RunError
from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.core.stages import StageContext
from ray_fair.link.decoders.graph import EmbeddingMatrix, TrainingGraph
from ray_fair.link.decoders.model import EpochFeatures, LinkDecoder
from ray_fair.link.decoders.scoring import DecoderResult
from ray_fair.link.decoders.training import DecoderRun, DecoderTraining, create_generators
from ray_fair.link.splits import add_reverse_edges
from ray_fair.nn.backend import Backend
from ray_fair.nn.random import fork_seeded_rng
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.catalog import EmbedderParams
from ray_fair.plugins.isolation import LoadedMethod
from ray_fair.plugins.network import Network
from ray_fair.plugins.tensors import (
    build_module,
    check_output_shape,
    create_edge_index,
    materialize_module,
)

_PLACEHOLDER_WIDTH = 64


def train_user_decoder(
    call: MethodCall, run: DecoderRun, sensitive: np.ndarray, protocol: Protocol, backend: Backend
) -> DecoderResult | RunError:
    """Import and train a user's decoder for one run.

    Returns:
        The training result, or the `RunError` that the decoder or the trainer raised.

    Raises:
        MethodError: If the user's code raises any other exception.
    """
    method = LoadedMethod.load(call)
    initialization_seed = derive_seed(run.seed, "decoder", "initialisation")
    with method.activate(derive_seed(run.seed, "decoder", "global"), backend.device):
        try:
            with fork_seeded_rng(initialization_seed, torch.device("cpu")):
                edges = run.split.train_edges
                network = build_network(method, run.features, edges, sensitive, run.params, backend)
            decoder = _NetworkAdapter(network.to(backend.device, backend.dtype), run, backend)
            training = DecoderTraining(decoder, [run], sensitive, protocol, backend)
            return training.fit(StageContext(backend.device), is_static=False)[0]
        except RunError as error:
            return error


def build_network(
    method: LoadedMethod,
    features: EmbeddingMatrix,
    edges: np.ndarray,
    sensitive: np.ndarray,
    params: Any,
    backend: Backend,
) -> Network:
    """Construct a user's decoder from copies of `features`, `edges` and `sensitive`."""
    x = backend.to_tensor(features).clone()
    if isinstance(params, EmbedderParams):
        network = _ModuleNetwork(method, x, edges, params, backend)
    else:
        arrays = deepcopy({"train_edges": edges, "sensitive": sensitive})
        network = method.check_type(method(features=x, backend=backend, **arrays), Network)
        _disable_edge_caches(network, params.edges)
    for parameter in network.parameters():
        # The fused Adam kernel requires contiguous parameters.
        parameter.data = parameter.data.contiguous()
    return network


def check_construction(method: LoadedMethod, params: Any, stats: DatasetStats) -> None:
    """Construct the decoder once, on a ring graph with random features: no encoder has run yet."""
    if isinstance(params, EmbedderParams):
        build_module(method, _PLACEHOLDER_WIDTH, params.out_channels)
        return
    nodes = np.arange(stats.nodes)
    ring_edges = np.sort(np.stack([nodes, np.roll(nodes, 1)], 1))
    features = np.random.random((stats.nodes, _PLACEHOLDER_WIDTH))
    sensitive = nodes % len(stats.group_sizes)
    network = build_network(method, features, ring_edges, sensitive, params, Backend())
    if params.edges == "dropedge" and type(network).train_on is Network.train_on:
        raise InputError("decoder.edges: dropedge needs a train_on(arcs). Add it, or use all.")


def _disable_edge_caches(module: nn.Module, edge_sampling: str) -> None:
    """Unset `cached` on PyG layers, before their first call, if the edges vary between calls."""
    if edge_sampling != "all":
        for layer in module.modules():
            if isinstance(vars(layer).get("cached"), int):
                vars(layer)["cached"] = False


class _NetworkAdapter(LinkDecoder):
    """A `Network` as a batch of one run."""

    def __init__(self, network: Network, run: DecoderRun, backend: Backend) -> None:
        super().__init__()
        self.network, self.generators = network, create_generators([run], "noise", backend)
        self._node_count, self._rng = (
            run.split.node_count,
            create_rng(run.seed, "decoder", "penalty"),
        )
        self._mask: Tensor | None = None
        self._states = torch.empty(0)

    def forward(self, x: EpochFeatures, graph: TrainingGraph) -> Tensor:
        first = x.compute_once(self.network.first)
        if graph.mask is not None and (self._mask is None or not graph.mask.equal(self._mask)):
            rows, columns, self._mask = graph.edges.rows, graph.edges.columns, graph.mask
            arcs = torch.stack([rows, columns], 1)[graph.mask & (rows != columns)]
            self.network.train_on(arcs.cpu().numpy())
        self._states = self.network(first)
        return pad(self._states, (0, 0, 0, graph.targets.size - self._node_count))[None]

    def compute_penalty(self, states: Tensor, graph: TrainingGraph) -> Tensor | float:
        """The network gets the tensor that it returned, without the run axis and the padding."""
        return self.network.penalty(self._states, self._rng)


class _ModuleNetwork(Network):
    """Adapts a PyG module to the `Network` interface."""

    def __init__(
        self,
        method: LoadedMethod,
        x: Tensor,
        edges: np.ndarray,
        params: EmbedderParams,
        backend: Backend,
    ) -> None:
        super().__init__()
        self.method, self.x, self.backend = method, x, backend
        self.out_channels = params.out_channels
        self.all_edges = self.sampled_edges = create_edge_index(add_reverse_edges(edges), backend)
        self.module = build_module(method, x.shape[1], self.out_channels)
        _disable_edge_caches(self.module, params.edges)
        materialize_module(self.module, backend, x, self.all_edges)

    def first(self) -> None:
        return None

    def train_on(self, arcs: np.ndarray) -> None:
        self.sampled_edges = create_edge_index(arcs, self.backend)

    def forward(self, first: None) -> Tensor:
        states = self.module(self.x, self.sampled_edges if self.training else self.all_edges)
        return check_output_shape(self.method, states, len(self.x), self.out_channels)
