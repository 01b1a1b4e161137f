"""G-FAME++ (Liu et al.): graph convolutions whose linear map is a gated mixture of experts."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ray_fair.link.decoders import diversity
from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.link.decoders.graph_norm import GraphNorm
from ray_fair.link.decoders.model import EpochFeatures, LinkDecoder
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap, add_bias, get_layer_shapes
from ray_fair.nn.module import BatchedModule, make_hyperparameter
from ray_fair.nn.nodes import NodeSet

_MIN_NOISE_SCALE = 0.01


class GFame(LinkDecoder):
    """The `gfame` decoder. `GfameParams` describes the arguments after `in_channels`."""

    def __init__(
        self,
        in_channels: int,
        hidden: int,
        layers: int,
        activation: str,
        dropout: float,
        graph_norm: bool,
        experts: int,
        top: int,
        contrast_nodes: int,
        embedding_diversity: float,
        layer_diversity: float,
        expert_diversity: float,
    ) -> None:
        super().__init__()
        shapes = get_layer_shapes(in_channels, hidden, hidden, layers)
        self.convs = nn.ModuleList(
            MixtureConv(*shape, experts, top, graph_norm) for shape in shapes
        )
        self.activation = nn.ReLU() if activation == "relu" else nn.Identity()
        self.dropout = Dropout(dropout)
        self.contrast_node_count = contrast_nodes if embedding_diversity else 0
        self.embedding_diversity = make_hyperparameter(embedding_diversity)
        self.layer_diversity = make_hyperparameter(layer_diversity)
        self.expert_diversity = make_hyperparameter(expert_diversity)
        self._layer_loss: Tensor | float = 0.0

    def forward(self, x: EpochFeatures, graph: TrainingGraph) -> Tensor:
        (first, *others), nodes = self._list_convs(), graph.targets
        outputs = [first(*x.compute_once(first.project, x.constant, nodes), graph)]
        for conv in others:
            outputs.append(conv(*conv.project(self.activation(outputs[-1]), nodes), graph))
        if self.training:
            self._layer_loss = diversity.compute_layer_loss(outputs, nodes)
        return self.dropout(outputs[-1])

    def compute_penalty(self, states: Tensor, graph: TrainingGraph) -> Tensor:
        # Keeping `_layer_loss` would retain this epoch's autograd graph during the next.
        layer_loss, self._layer_loss = self._layer_loss, 0.0
        expert_loss = sum(
            diversity.compute_expert_loss(conv.experts) for conv in self._list_convs()
        )
        penalty = self.layer_diversity * layer_loss + self.expert_diversity * expert_loss
        if not self.contrast_node_count:
            return penalty
        sample = diversity.draw_contrast_sample(graph, self.contrast_node_count, self.generators)
        embedding_loss = diversity.compute_embedding_loss(states, sample, graph.targets)
        return penalty + self.embedding_diversity * embedding_loss

    def _list_convs(self) -> list[MixtureConv]:
        return [conv for conv in self.convs if isinstance(conv, MixtureConv)]


class MixtureConv(BatchedModule):
    """`conv(*conv.project(x, nodes), graph)` mixes each node's `top_k` experts, then aggregates."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        expert_count: int,
        top_k: int,
        uses_graph_norm: bool,
    ) -> None:
        super().__init__()
        self.top_k, bound = top_k, in_channels**-0.5
        self.experts = nn.Parameter(
            torch.empty(expert_count, in_channels, out_channels).uniform_(-bound, bound)
        )
        self.gate = nn.Parameter(torch.zeros(in_channels, expert_count))
        self.noise = nn.Parameter(torch.zeros(in_channels, expert_count))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.norm = GraphNorm(in_channels) if uses_graph_norm else None

    def project(self, x: Tensor | ConstantFeatures, nodes: NodeSet) -> list[Tensor]:
        """Return the concatenated expert outputs, and the concatenated gate and noise logits."""
        weights = self.experts.transpose(1, 2).flatten(2), torch.cat([self.gate, self.noise], -1)
        maps = self.norm(x, nodes, weights) if self.norm else map(LinearMap, weights)
        return [linear(x).contiguous() for linear in maps]

    def forward(self, outputs: Tensor, gate_outputs: Tensor, graph: TrainingGraph) -> Tensor:
        logits, noise = gate_outputs.chunk(2, -1)
        if self.training:
            logits = logits + self.draw_noise(logits) * (softplus(noise) + _MIN_NOISE_SCALE)
        indices = _find_top_indices(logits.detach(), self.top_k)
        log_gates = logits.flatten().index_select(0, indices).view(self.top_k, -1).log_softmax(0)
        selected = outputs.view(logits.numel(), -1).index_select(0, indices)
        # The authors average the experts' exponentials, and take the logarithm.
        mixture = reduce(torch.logaddexp, selected.add_(log_gates.view(-1, 1)).chunk(self.top_k))
        return add_bias(graph.aggregate(mixture.unflatten(0, (len(logits), -1))), self.bias)

    def draw_noise(self, logits: Tensor) -> Tensor:
        """Return standard normal values shaped like `logits`, by inverse transform sampling."""
        uniform = self.generators.draw_uniform(*logits.shape[1:]).to(logits.dtype)
        # Half a float32 step keeps the argument inside (−1, 1).
        return uniform.mul_(2).sub_(1 - 2**-24).erfinv_().mul_(2**0.5)


def _find_top_indices(logits: Tensor, top_k: int) -> Tensor:
    """Return flat indices into `logits`: every node's largest, then its second largest, and so on.

    `topk` is slow on a GPU for many short rows, and its ties depend on the device.
    """
    remaining = logits.flatten(0, 1).clone()
    row_starts = torch.arange(0, logits.numel(), logits.shape[-1], device=logits.device)
    indices = []
    for _ in range(top_k):
        columns = remaining.argmax(1, keepdim=True)
        remaining.scatter_(1, columns, -torch.inf)
        indices.append(row_starts + columns[:, 0])
    return torch.cat(indices)
