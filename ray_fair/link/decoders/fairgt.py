"""FairGT (Luo et al.): each node attends over its own token and two sums over its group."""

import numpy as np
import torch
from scipy.sparse.linalg import eigsh
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, pad

from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.link.decoders.model import EpochFeatures, LinkDecoder
from ray_fair.link.splits import create_adjacency
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.linear import Linear, LinearMap
from ray_fair.nn.matmul import matmul, sum_outer_products
from ray_fair.nn.normalization import LayerNorm
from ray_fair.nn.sparse import map_distinct

_TOKEN_COUNT = 3
# Nodes are encoded independently. On a CPU, chunks keep the temporaries small and in the cache.
_CPU_CHUNK_NODE_COUNT = 4096


class FairGT(LinkDecoder):
    """The `fairgt` decoder. `FairgtParams` describes the arguments after `in_channels`."""

    def __init__(
        self,
        in_channels: int,
        hidden: int,
        layers: int,
        heads: int,
        dropout: float,
        eigenvectors: int,
    ) -> None:
        super().__init__()
        self.eigenvector_count = eigenvectors
        self.embed = Linear(in_channels + eigenvectors, hidden)
        self.layers = nn.Sequential(
            *(TransformerLayer(hidden, heads, dropout) for _ in range(layers))
        )
        self.norm = LayerNorm(hidden)
        # The authors also score the node's own token and add a bias; a softmax cancels both.
        self.score = Linear(hidden, 1, bias=False)
        self.out = Linear(hidden, hidden)
        for module in self.modules():
            if isinstance(module, Linear):
                nn.init.normal_(module.weight, std=0.02 / layers**0.5)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, x: EpochFeatures, graph: TrainingGraph) -> Tensor:
        tokens = x.compute_once(self._embed_tokens, graph.unmasked)
        chunks = tokens.split(_CPU_CHUNK_NODE_COUNT if tokens.is_cpu else tokens.shape[2], 2)
        return torch.cat([self._encode_tokens(chunk.flatten(1, 2)) for chunk in chunks], 1)

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        """Return the node states of `tokens` (runs, 3 × nodes, hidden), ordered by hop."""
        tokens = self.norm(self.layers(tokens))
        node_tokens, sums = tokens.unflatten(1, (_TOKEN_COUNT, -1)).split([1, _TOKEN_COUNT - 1], 1)
        weights = self.score(sums.flatten(1, 2)).view(*sums.shape[:-1], 1).softmax(1)
        return self.out(node_tokens.squeeze(1) + (weights * sums).sum(1))

    def _embed_tokens(self, graph: TrainingGraph) -> Tensor:
        """Return (runs, 3, nodes, hidden). The group sums commute with the linear map."""
        assert self.embed.bias is not None
        feature_weight, structure_weight = self.embed.weight.split(
            [graph.features.channel_count, self.eigenvector_count], 1
        )
        node_tokens = graph.features.project(feature_weight)
        if self.eigenvector_count:
            structure = graph.compute_once(_stack_eigenvectors, self.eigenvector_count)
            node_tokens = node_tokens + matmul(structure, structure_weight)
        first_hop = _sum_over_group(node_tokens, graph)
        tokens = torch.stack([node_tokens, first_hop, _sum_over_group(first_hop, graph)], 1)
        return tokens.add_(self.embed.bias[:, None, None])


class TransformerLayer(nn.Module):
    """A pre-LayerNorm transformer layer over each node's three tokens."""

    def __init__(self, channel_count: int, head_count: int, dropout_rate: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm, self.feed_forward_norm = (
            LayerNorm(channel_count),
            LayerNorm(channel_count),
        )
        self.query, self.value, self.out = (Linear(channel_count, channel_count) for _ in range(3))
        # The softmax cancels the authors' key bias, whose gradient would be rounding error.
        self.key = Linear(channel_count, channel_count, bias=False)
        self.expand, self.contract = (
            Linear(channel_count, 2 * channel_count),
            Linear(2 * channel_count, channel_count),
        )
        self.dropout = Dropout(dropout_rate)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.dropout(self.out(self._compute_attention(tokens)))
        (hidden,) = _apply_normalized_layers(tokens, self.feed_forward_norm, self.expand)
        return tokens + self.dropout(self.contract(gelu(hidden)))

    def _compute_attention(self, tokens: Tensor) -> Tensor:
        shape = len(tokens), _TOKEN_COUNT, -1, tokens.shape[-1] // self.head_count
        outputs = _apply_normalized_layers(
            tokens, self.attention_norm, self.query, self.key, self.value
        )
        queries, keys, values = (output.reshape(shape) for output in outputs)
        # With three tokens, elementwise products are faster than a matrix product per node.
        scores = torch.stack([(queries * key).sum(-1) for key in keys.split(1, 1)], 1)
        weights = self.dropout((scores * shape[-1] ** -0.5).softmax(1))
        first, *others = zip(weights[..., None].unbind(1), values.split(1, 1), strict=True)
        output = torch.mul(*first)
        for weight, value in others:
            output = output.addcmul_(weight, value)
        return output.reshape(tokens.shape)


def _apply_normalized_layers(x: Tensor, norm: LayerNorm, *layers: Linear) -> list[Tensor]:
    """Return each `layer(norm(x))`. Folding the affine map into `layers` saves a copy of `x`."""
    affine = LinearMap(torch.diag_embed(norm.weight), norm.bias)
    standardized = layer_norm(x, x.shape[-1:])
    return [affine.compose(layer.get_map())(standardized) for layer in layers]


def compute_eigenvectors(edges: np.ndarray, node_count: int, vector_count: int) -> np.ndarray:
    """Return the eigenvectors of largest |eigenvalue|, each with its largest entry positive."""
    start = np.random.default_rng(0).random(node_count)
    adjacency = create_adjacency(edges, node_count)
    values, vectors = eigsh(adjacency, min(vector_count, node_count - 1), v0=start, tol=1e-9)
    vectors = vectors[:, np.argsort(-np.abs(values), kind="stable")]
    return vectors * np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(0)[None], 0))


def _stack_eigenvectors(graph: TrainingGraph, vector_count: int) -> Tensor:
    nodes, node_count = graph.targets, graph.targets.counts[0]
    vectors = map_distinct(
        lambda edges: compute_eigenvectors(edges, node_count, vector_count), graph.train_edges
    )
    stacked = nodes.backend.to_tensor(np.stack(vectors))
    return pad(stacked, (0, vector_count - stacked.shape[-1], 0, nodes.size - node_count))


def _sum_over_group(states: Tensor, graph: TrainingGraph) -> Tensor:
    """Return the sum over the other nodes of each node's group, or 0 if that is unknown."""
    membership, has_group = graph.compute_once(_encode_groups)
    totals = matmul(membership, sum_outer_products(membership, states))
    return torch.addcmul(totals, has_group, states, value=-1)


def _encode_groups(graph: TrainingGraph) -> tuple[Tensor, Tensor]:
    """Return one-hot groups of shape (runs, nodes, groups), and their sums over the groups."""
    sensitive = graph.targets.sensitive
    groups = torch.arange(max(1, int(sensitive.max()) + 1), device=sensitive.device)
    membership = (sensitive[..., None] == groups).to(graph.targets.backend.dtype)
    return membership, membership.sum(-1, keepdim=True)
