"""Reference decoders in PyTorch Geometric, with memory linear in the graph size.

`pair_weights(decoder)` yields each weight together with its counterpart in a stacked decoder.
"""

import warnings
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from scipy.sparse.linalg import eigsh
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, GraphNorm
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import (
    degree,
    negative_sampling,
    scatter,
    sort_edge_index,
    to_scipy_sparse_matrix,
    to_torch_csr_tensor,
)

from ray_fair.metrics.ranking import compute_auc


class TorchDraws:
    """Draws from torch's global generator. Equality tests substitute recorded draws."""

    def apply_dropout(self, x, rate, is_training):
        return functional.dropout(x, rate, is_training)

    def draw_noise(self, logits):
        return torch.randn_like(logits)

    def draw_edge_values(self, edge_count, epoch, device):
        return torch.rand(edge_count, device=device)

    def draw_negatives(self, graph, node_count, negative_count):
        return negative_sampling(graph, node_count, negative_count)

    def draw_contrast_sample(self, sorted_graph, degrees, sample_count):
        """Return one two-step walk per edge, its weight, and `sample_count` distinct nodes."""
        starts, middles = sorted_graph
        steps = (torch.rand(len(middles), device=middles.device) * degrees[middles]).long()
        ends = middles[(degrees.cumsum(0) - degrees)[middles] + steps]
        nodes = torch.randperm(len(degrees), device=middles.device)[:sample_count]
        return torch.stack([starts, ends]), degrees[middles], nodes


class ReferenceDecoder(nn.Module):
    """`forward(graph)` returns node states. `graph` is a PyG edge index of shape (2, messages)."""

    def __init__(self, features, edges, sensitive, params):
        super().__init__()
        self.params, self.features, self.draws = params, features, TorchDraws()
        self.sensitive = torch.tensor(sensitive, device=features.device)
        edges = torch.tensor(edges.T, device=features.device)
        self.graph = torch.cat([edges.flip(0), edges], dim=1)
        self.widths = [features.shape[1]] + [params.hidden] * (params.layers - 1)

    def apply_dropout(self, x):
        return self.draws.apply_dropout(x, self.params.dropout, self.training)

    def compute_penalty(self, states):
        return 0

    def sample_edges(self):
        """Yield each epoch's graph, positives and negative count."""
        params, graph, edge_count = self.params, self.graph, self.graph.shape[1]
        source_groups, target_groups = self.sensitive[graph]
        probabilities = torch.where(
            source_groups != target_groups, 0.5 + params.delta, 0.5 - params.delta
        )
        probabilities[(source_groups < 0) | (target_groups < 0)] = 0.5
        for epoch in range(1, params.epochs + 1):
            if params.edges == "all":
                yield graph, graph, edge_count
            elif params.edges == "dropedge":
                values = self.draws.draw_edge_values(edge_count // 2, epoch, graph.device)
                yield graph[:, (values >= params.edge_dropout).repeat(2)], graph, edge_count
            else:
                if epoch == 1 or epoch % 10 == 0:
                    values = self.draws.draw_edge_values(edge_count, epoch, graph.device)
                    kept = graph[:, values < probabilities]
                yield kept, kept, edge_count // 2

    def compute_loss(self, graph, positives, negative_count):
        states = self.train()(graph)
        negatives = self.draws.draw_negatives(self.graph, len(states), negative_count)
        logits = compute_dot_products(states, torch.cat([positives, negatives], dim=1))
        labels = torch.arange(len(logits), device=logits.device) < positives.shape[1]
        loss = functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        return loss + self.compute_penalty(states)

    def fit(self, val):
        """Return the loss and the validation AUC of each epoch."""
        device, params = self.graph.device, self.params
        optimizer = torch.optim.Adam(self.parameters(), params.lr, weight_decay=params.weight_decay)
        val_endpoints, val_labels = (
            torch.tensor(array, device=device) for array in (val.endpoints.T, val.is_linked)
        )
        losses, aucs = [], []
        for sample in self.sample_edges():
            loss = self.compute_loss(*sample)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            with torch.no_grad():
                aucs.append(
                    compute_auc(
                        compute_dot_products(self.eval()(self.graph), val_endpoints), val_labels
                    ).item()
                )
        return losses, aucs

    @lru_cache(maxsize=2)  # noqa: B019
    def prepare_graph(self, graph):
        """Return a CSR adjacency, normalized once per distinct graph."""
        node_count = len(self.features)
        graph, weights = gcn_norm(graph, num_nodes=node_count, dtype=self.features.dtype)
        with warnings.catch_warnings(action="ignore"):
            return to_torch_csr_tensor(graph.flip(0), weights, size=node_count)


def compute_dot_products(states, pairs):
    return (states.index_select(0, pairs[0]) * states.index_select(0, pairs[1])).sum(1)


class ReferenceGCN(ReferenceDecoder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.convs = nn.ModuleList(map(self.create_conv, self.widths))

    def create_conv(self, width):
        return GCNConv(width, self.params.hidden, normalize=False)

    def pair_weights(self, decoder):
        for conv, stacked in zip(self.convs, decoder.convs, strict=True):
            yield from [(conv.lin.weight.T, stacked.weight), (conv.bias, stacked.bias)]
            if isinstance(conv, GATConv):
                yield conv.att_src[0], stacked.source_attention
                yield conv.att_dst[0], stacked.target_attention

    def forward(self, graph):
        states, graph = self.features, self.prepare_graph(graph)
        for index, conv in enumerate(self.convs):
            if index and self.params.activation == "relu":
                states = states.relu()
            states = self.apply_dropout(conv(states, graph))
        return states


class ReferenceGAT(ReferenceGCN):
    def create_conv(self, width):
        return GATConv(width, self.params.hidden // self.params.heads, self.params.heads)

    def prepare_graph(self, graph):
        return graph


class ReferenceTransformerLayer(nn.Module):
    """The FairGT authors' layer, on tokens of shape (nodes, 3, channels)."""

    def __init__(self, channel_count, head_count):
        super().__init__()
        self.head_count = head_count
        self.attention_norm, self.feed_forward_norm = (
            nn.LayerNorm(channel_count),
            nn.LayerNorm(channel_count),
        )
        self.query, self.key, self.value, self.out = (
            nn.Linear(channel_count, channel_count) for _ in range(4)
        )
        self.expand = nn.Linear(channel_count, 2 * channel_count)
        self.contract = nn.Linear(2 * channel_count, channel_count)

    def forward(self, tokens, dropout):
        x = self.attention_norm(tokens)
        queries, keys, values = (
            linear(x).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        weights = dropout((queries @ keys.mT * keys.shape[-1] ** -0.5).softmax(-1))
        tokens = tokens + dropout(self.out((weights @ values).transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.expand(self.feed_forward_norm(tokens)))
        return tokens + dropout(self.contract(hidden))


class ReferenceFairGT(ReferenceDecoder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        params, features, width = self.params, self.features, self.params.hidden
        adjacency = to_scipy_sparse_matrix(self.graph, num_nodes=len(features)).astype(float)
        values, vectors = eigsh(adjacency.tocsr(), params.eigenvectors, tol=1e-9)
        vectors = torch.tensor(vectors[:, np.argsort(-np.abs(values))]).to(features)
        vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        self_tokens = torch.cat([features, vectors], dim=1)
        first_hop = self.sum_over_group(self_tokens)
        self.tokens = torch.stack([self_tokens, first_hop, self.sum_over_group(first_hop)], dim=1)

        self.embed, self.norm = nn.Linear(self_tokens.shape[1], width), nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            ReferenceTransformerLayer(width, params.heads) for _ in range(params.layers)
        )
        self.score, self.out = nn.Linear(2 * width, 1), nn.Linear(width, width)

    def sum_over_group(self, x):
        groups = self.sensitive + 1
        return (scatter(x, groups)[groups] - x) * (groups > 0)[:, None]

    def pair_weights(self, decoder):
        for name, weight in self.named_parameters():
            # A softmax cancels the key's bias, the score's bias and the self token's score.
            if not name.startswith("score") and not name.endswith("key.bias"):
                yield weight.t(), decoder.get_parameter(name)
        yield self.score.weight[:, self.params.hidden :].T, decoder.score.weight

    def forward(self, graph):
        tokens = self.embed(self.tokens)
        for layer in self.layers:
            tokens = layer(tokens, self.apply_dropout)
        self_tokens, sums = self.norm(tokens).split([1, 2], dim=1)
        weights = self.score(torch.cat([self_tokens.expand_as(sums), sums], dim=2)).softmax(1)
        return self.out(self_tokens[:, 0] + (weights * sums).sum(1))


class ReferenceMixture(nn.Module):
    def __init__(self, width, params, draw_noise):
        super().__init__()
        self.top_k, self.draw_noise, bound = params.top, draw_noise, width**-0.5
        self.experts = nn.Parameter(
            torch.empty(params.experts, width, params.hidden).uniform_(-bound, bound)
        )
        self.gate, self.noise = (nn.Parameter(torch.zeros(width, params.experts)) for _ in range(2))

    def forward(self, inputs):
        logits = inputs @ self.gate
        if self.training:
            scale = functional.softplus(inputs @ self.noise) + 0.01
            logits = logits + self.draw_noise(logits) * scale
        top_logits, indices = logits.topk(self.top_k)
        gates = torch.zeros_like(logits).scatter(1, indices, top_logits.softmax(1))
        return (gates.T[..., None] * (inputs @ self.experts).exp()).sum(0).log()


class ReferenceGFame(ReferenceDecoder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.norms = nn.ModuleList(map(GraphNorm, self.widths))
        self.convs = nn.ModuleList(
            GCNConv(width, self.params.hidden, normalize=False) for width in self.widths
        )
        for conv, width in zip(self.convs, self.widths, strict=True):
            conv.lin = ReferenceMixture(width, self.params, lambda x: self.draws.draw_noise(x))
        self.sorted_graph = sort_edge_index(self.graph)
        self.degrees = degree(self.graph[0], len(self.features), torch.int64)

    def pair_weights(self, decoder):
        for norm, conv, stacked in zip(self.norms, self.convs, decoder.convs, strict=True):
            yield conv.bias, stacked.bias
            for name in ("experts", "gate", "noise"):
                yield getattr(conv.lin, name), getattr(stacked, name)
            for name in ("weight", "bias", "mean_scale"):
                yield getattr(norm, name), getattr(stacked.norm, name)

    def forward(self, graph):
        states, graph, self.outputs = self.features, self.prepare_graph(graph), []
        for norm, conv in zip(self.norms, self.convs, strict=True):
            if self.outputs and self.params.activation == "relu":
                states = states.relu()
            states = conv(norm(states), graph)
            self.outputs.append(states)
        return self.apply_dropout(states)

    def compute_penalty(self, states):
        params, cosine = self.params, functional.cosine_similarity
        total = params.embedding_diversity * self.compute_embedding_loss(states)
        pairs = list(pairwise(self.outputs))
        for lower, upper in pairs:
            total = total + params.layer_diversity * cosine(lower, upper).abs().mean() / len(pairs)
        for conv in self.convs:
            unit_vectors = functional.normalize(conv.lin.experts.flatten(1))
            total = total - params.expert_diversity * torch.pdist(unit_vectors).min() ** 2
        return total

    def compute_embedding_loss(self, states):
        walks, walk_counts, sampled_nodes = self.draws.draw_contrast_sample(
            self.sorted_graph, self.degrees, self.params.contrast_nodes
        )
        unit_vectors, nodes = (
            functional.normalize(states),
            torch.arange(len(states), device=sampled_nodes.device),
        )
        terms = (
            compute_dot_products(unit_vectors, walks) * (walks[0] != walks[1])
        ).exp() * walk_counts
        numerators = scatter(terms, walks[0], dim_size=len(states))
        cosines = (unit_vectors @ unit_vectors[sampled_nodes].T) * (nodes[:, None] != sampled_nodes)
        denominators = cosines.exp().sum(1) * len(states) / len(sampled_nodes)
        return -(numerators / denominators)[self.degrees > 0].log().sum() / len(states)


def compute_exact_embedding_loss(states, walk_counts):
    """Return the embedding diversity loss from the nodes × nodes matrix of two-step walks."""
    unit_vectors = functional.normalize(states)
    terms = (
        (unit_vectors @ unit_vectors.T) * (1 - torch.eye(len(unit_vectors)).to(unit_vectors))
    ).exp()
    numerators = (terms * walk_counts).sum(1)
    return -(numerators / terms.sum(1))[numerators > 0].log().sum() / len(states)


REFERENCE_DECODERS = {
    "gcn": ReferenceGCN,
    "gat": ReferenceGAT,
    "fairgt": ReferenceFairGT,
    "gfame": ReferenceGFame,
}
