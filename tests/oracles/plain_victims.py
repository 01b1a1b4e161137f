"""References for the models that minimize only the cross-entropy, in plain PyG.

Submodules have the same names as in ray_fair, and the initialization in docs/victims.md.
"""

from functools import cached_property
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import APPNP, GATConv, GCNConv, SAGEConv
from torch_geometric.utils import scatter, softmax, spmm

from tests.oracles.node_models import (
    build_normalized_adjacency,
    get_dense_features,
    take_gradient_step,
)


class GraphData:
    """A graph's tensors, with the edges in each format that a PyG layer accepts."""

    def __init__(self, graph, backend, with_injected_loops=False):
        self.x, self.groups = (
            get_dense_features(graph, backend),
            backend.to_index_tensor(graph.sensitive),
        )
        self.normalized_adjacency = build_normalized_adjacency(graph, backend, with_injected_loops)
        self.cache = {}

    @cached_property
    def edge_index(self):
        return self.normalized_adjacency.to_sparse_coo().indices().flip(0)

    @cached_property
    def adjacency(self):
        adjacency = self.normalized_adjacency.clone()
        adjacency.values().fill_(1)
        return adjacency


class TorchNoise:
    """Draws from torch's global generator. Tests substitute `RecordedNoise`."""

    def apply_dropout(self, x, rate):
        return F.dropout(x, rate)

    def draw_gumbel(self, logits, mask_count):
        return -logits.new_empty(mask_count, *logits.shape).exponential_().log()


def create_gcn_layer(in_channels, out_channels):
    return GCNConv(in_channels, out_channels, normalize=False)


def create_sage_layer(in_channels, out_channels):
    layer = SAGEConv(in_channels, out_channels)
    for linear in (layer.lin_l, layer.lin_r):
        nn.init.xavier_uniform_(linear.weight, 2**0.5)
    return layer


def create_attention_layer(in_channels, out_channels):
    layer = GATConv(in_channels, out_channels, add_self_loops=False)
    nn.init.xavier_normal_(layer.lin.weight, 2**0.5)
    for vector in (layer.att_src, layer.att_dst):
        nn.init.normal_(vector, std=(2 / out_channels) ** 0.5)
    return layer


class PlainModel(nn.Module):
    """A model of one run. `forward(data)` returns the logits and the last hidden layer or None."""

    with_injected_loops = False

    def __init__(self, task, params, protocol, seed):
        super().__init__()
        self.task, self.params, self.protocol, self.seed = task, params, protocol, seed
        self.noise, self.data = TorchNoise(), self.convert_graph(task.graph)
        self.in_channels, self.class_count = self.data.x.shape[1], task.train.truth.classes
        self.train_nodes = task.backend.to_index_tensor(task.train.nodes)
        self.val_nodes = task.backend.to_index_tensor(task.val.nodes)
        self.create_layers()
        self.to(self.data.x)
        self.create_optimizers()

    def convert_graph(self, graph):
        return GraphData(graph, self.task.backend, self.with_injected_loops)

    def get_layer_shapes(self, out_channels):
        hidden_widths = [self.params.hidden] * (self.params.layers - 1)
        return list(pairwise([self.in_channels, *hidden_widths, out_channels]))

    def create_adam(self, *modules, is_decayed=True):
        parameters = nn.ModuleList(modules).parameters()
        weight_decay = self.params.weight_decay if is_decayed else 0
        return torch.optim.Adam(parameters, self.params.lr, weight_decay=weight_decay)

    def create_optimizers(self):
        self.adam = self.create_adam(*self.children())

    def apply_dropout(self, x):
        is_active = self.training and self.params.dropout
        return self.noise.apply_dropout(x, self.params.dropout) if is_active else x

    @torch.no_grad()
    def predict(self, data):
        outputs = self.eval()(data)
        self.train()
        return outputs

    def pretrain(self):
        """Run setup that precedes the first epoch. By default, do nothing."""

    def train_epoch(self, validate):
        """Call `validate` with the validation logits, and return the loss if it is recorded."""
        logits, _ = self(self.data)
        evaluated = self.predict(self.data)[0] if self.params.dropout else logits.detach()
        validate(evaluated[self.val_nodes])
        loss = F.cross_entropy(logits[self.train_nodes], self.task.train.truth.labels)
        take_gradient_step(loss, self.adam)
        return loss.detach()


class GCN(PlainModel):
    create_layer, graph_format = staticmethod(create_gcn_layer), "normalized_adjacency"
    activation = staticmethod(F.relu)

    def create_layers(self):
        shapes = self.get_layer_shapes(self.class_count)
        self.convs = nn.ModuleList(self.create_layer(*shape) for shape in shapes)

    def forward(self, data):
        graph = getattr(data, self.graph_format)
        hidden, x = None, self.convs[0](data.x, graph)
        for conv in self.convs[1:]:
            hidden, x = x, conv(self.apply_dropout(self.activation(x)), graph)
        return x, hidden


class GraphSAGE(GCN):
    create_layer, graph_format = staticmethod(create_sage_layer), "adjacency"


class GAT(GCN):
    create_layer, graph_format = staticmethod(create_attention_layer), "edge_index"
    activation = staticmethod(F.elu)


class MLP(PlainModel):
    def create_layers(self):
        *layers, last = (nn.Linear(*shape) for shape in self.get_layer_shapes(self.class_count))
        self.hidden_layers, self.classifier = nn.ModuleList(layers), last

    def forward(self, data):
        return self.compute_logits(data.x)

    def compute_logits(self, x):
        hidden = None
        for layer in self.hidden_layers:
            hidden = layer(x)
            x = self.apply_dropout(hidden.relu())
        return self.classifier(x), hidden


class APPNPModel(MLP):
    def create_layers(self):
        super().create_layers()
        self.propagation = APPNP(1, self.params.teleport, normalize=False)

    def forward(self, data):
        logits, hidden = self.compute_logits(self.apply_dropout(data.x))
        return self.propagation(logits, data.normalized_adjacency), hidden


class SGC(PlainModel):
    """PyG's `SGConv(cached=True)`, written out so that dropout can follow the propagation."""

    def create_layers(self):
        self.classifier = nn.Linear(self.in_channels, self.class_count)
        nn.init.xavier_uniform_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, data):
        if "propagated" not in data.cache:
            x = data.x
            for _ in range(self.params.layers):
                x = spmm(data.normalized_adjacency, x)
            data.cache["propagated"] = x
        return self.classifier(self.apply_dropout(data.cache["propagated"])), None


class FairGAT(PlainModel):
    """FairGAT without algebraic shortcuts: each matrix is divided by its spectral norm."""

    def create_layers(self):
        shapes = self.get_layer_shapes(self.params.hidden)
        self.convs = nn.ModuleList(create_attention_layer(*shape) for shape in shapes)
        self.classifier = nn.Linear(self.params.hidden, self.class_count)

    def partition_edges(self, data):
        """Return (edge indices, total attention) for the inter-group edges and for all others."""
        sources, targets = data.edge_index
        is_inter_group = data.groups[sources] + data.groups[targets] == 1
        has_inter_group_edge = scatter(
            is_inter_group.to(data.x), targets, dim_size=len(data.x), reduce="max"
        )
        boundary_fraction_sum = sum(
            has_inter_group_edge[data.groups == group].mean() for group in (0, 1)
        )
        total_weight = min(self.params.alpha_max, 1 / boundary_fraction_sum)
        inter_edges, other_edges = is_inter_group.nonzero()[:, 0], (~is_inter_group).nonzero()[:, 0]
        other_weights = 1 - total_weight * has_inter_group_edge[targets[other_edges]]
        return (inter_edges, total_weight), (other_edges, other_weights)

    def compute_attention(self, data, scores):
        if "partition" not in data.cache:
            data.cache["partition"] = self.partition_edges(data)
        weights, targets = torch.zeros_like(scores), data.edge_index[1]
        for edges, total_weight in data.cache["partition"]:
            weights[edges] = total_weight * softmax(
                scores[edges], targets[edges], num_nodes=len(data.x)
            )
        return weights

    def forward(self, data):
        def normalize_spectrally(matrix):
            return matrix / torch.linalg.svdvals(matrix)[0]

        def rescale_channels(x):
            return self.params.eta * x / x.std(0, correction=0)

        x, (sources, targets) = data.x, data.edge_index
        for conv in self.convs:
            values = rescale_channels(F.linear(x, normalize_spectrally(conv.lin.weight)))
            scores = (values @ conv.att_src[0, 0])[sources] + (values @ conv.att_dst[0, 0])[targets]
            weights = self.compute_attention(data, F.leaky_relu(scores, 0.2))
            messages = weights[:, None] * values.index_select(0, sources)
            hidden = rescale_channels(scatter(messages, targets, dim_size=len(x)) + conv.bias)
            x = self.apply_dropout(hidden.relu())
        return F.linear(
            x, normalize_spectrally(self.classifier.weight), self.classifier.bias
        ), hidden
