"""Shared parts of the plain PyG reference implementations."""

import warnings
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor


def get_dense_features(graph, backend):
    """Return the features of `graph` as a dense tensor on `backend`."""
    features = graph.features
    return backend.to_tensor(features if isinstance(features, np.ndarray) else features.toarray())


def build_normalized_adjacency(graph, backend, with_injected_loops=False):
    """Return D^-½ (A + I) D^-½ as a sparse CSR tensor, computed by PyG."""
    edges = backend.to_index_tensor(graph.edges).T
    loops = backend.to_index_tensor(
        np.arange(len(graph) - (0 if with_injected_loops else len(graph.serves)))
    )
    edge_index = torch.cat([edges, edges.flip(0), loops.expand(2, -1)], 1)
    edge_index, weights = gcn_norm(
        edge_index, num_nodes=len(graph), add_self_loops=False, dtype=backend.dtype
    )
    with warnings.catch_warnings(action="ignore"):
        return to_torch_csr_tensor(edge_index, weights, size=len(graph))


def draw_xavier_uniform(rng, shape, gain=1.0):
    """Return a Xavier uniform NumPy array of `shape`."""
    return gain * np.sqrt(6 / sum(shape)) * rng.uniform(-1, 1, shape)


def create_convolution(weight, backend):
    """Return a `GCNConv` initialized with `weight` (in_channels, out_channels)."""
    layer = GCNConv(*weight.shape, normalize=False).to(backend.device, backend.dtype)
    layer.lin.weight.data = backend.to_tensor(weight.T)
    return layer


def take_gradient_step(loss, *optimizers):
    """Backpropagate `loss`, and take one step with each of `optimizers`."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


class PlainGCN(nn.Module):
    def __init__(self, task, rng, hidden_channels, layer_count=2):
        super().__init__()
        widths = [
            task.graph.features.shape[1],
            *[hidden_channels] * (layer_count - 1),
            task.train.truth.classes,
        ]
        self.layers = nn.ModuleList(
            create_convolution(draw_xavier_uniform(rng, shape), task.backend)
            for shape in pairwise(widths)
        )

    def forward(self, x, adjacency):
        for layer in self.layers[:-1]:
            x = layer(x, adjacency).relu()
        return self.layers[-1](x, adjacency)
