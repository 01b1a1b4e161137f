"""G-FAME++'s three losses, with one value per run. Each is lower for a more diverse argument."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ray_fair.link.decoders.graph import TrainingGraph
from ray_fair.nn.matmul import matmul
from ray_fair.nn.nodes import NodeSet, select_rows
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.random import RunGenerators


class ContrastSample(NamedTuple):
    """An unbiased sample of the two sums over all nodes in `compute_embedding_loss`."""

    walks: SparsityPattern
    """For each direction of each edge, the first and last node of one two-step walk."""
    walk_counts: Tensor
    """The number of candidates for each of `walks`: the degree of its middle node."""
    nodes: Tensor
    """Distinct nodes of each run, as indices for `select_rows`."""


class _FirstSteps(NamedTuple):
    """The edges in both directions, sorted by their start."""

    starts: Tensor
    middles: Tensor
    middle_offsets: Tensor
    """The index of the first edge that starts at each edge's middle node."""
    middle_degrees: Tensor


def draw_contrast_sample(
    graph: TrainingGraph, node_count: int, generators: RunGenerators
) -> ContrastSample:
    """Draw the walks, and up to `node_count` nodes per run without replacement."""
    steps, nodes = graph.compute_once(_list_first_steps), graph.targets
    run_count, total_count = len(nodes.counts), nodes.counts[0]
    uniform = generators.draw_uniform(len(steps.starts) // run_count).flatten()
    choices = uniform.double().mul_(steps.middle_degrees).long()
    ends = steps.middles.index_select(0, steps.middle_offsets + choices)
    sampled_nodes = generators.draw_uniform(total_count).topk(min(node_count, total_count)).indices
    offsets = torch.arange(run_count, device=sampled_nodes.device)[:, None] * nodes.size
    walks = SparsityPattern(steps.starts, ends, graph.edges.shape)
    return ContrastSample(walks, steps.middle_degrees, (sampled_nodes + offsets).flatten())


def compute_embedding_loss(states: Tensor, sample: ContrastSample, nodes: NodeSet) -> Tensor:
    """Return the mean over nodes u of −ln(Σ_v walks(u, v) e^cos(u, v) / Σ_v e^cos(u, v)).

    walks(u, v) counts two-step walks. A node's cosine with itself is 0; an isolated node adds 0.
    """
    units, walks = states * _compute_inverse_norms(states)[..., None], sample.walks
    cosines = walks.compute_dot_products(units, units) * (walks.rows != walks.columns)
    walk_terms = cosines.exp() * sample.walk_counts
    numerators = states.new_zeros(walks.shape[0]).scatter_add(0, walks.rows, walk_terms)
    sampled_units = select_rows(units, sample.nodes)
    sums = matmul(units, sampled_units.mT).exp().sum(-1).flatten()
    self_terms = sampled_units.square().sum(-1).exp().flatten() - 1
    sums = sums.scatter_add(0, sample.nodes, -self_terms)
    denominators = sums * (nodes.counts[0] / sampled_units.shape[1])
    ratios = denominators / torch.where(numerators > 0, numerators, denominators)
    return (ratios.log().view(len(states), -1) * nodes.mean_weights).sum(1)


def compute_layer_loss(outputs: Sequence[Tensor], nodes: NodeSet) -> Tensor | float:
    """Return the mean |cosine| between a node's outputs of successive layers."""
    cosines = [
        (lower * upper).sum(-1) * _compute_inverse_norms(lower) * _compute_inverse_norms(upper)
        for lower, upper in pairwise(outputs)
    ]
    return (torch.stack(cosines).abs().mean(0) * nodes.mean_weights).sum(1) if cosines else 0.0


def compute_expert_loss(weights: Tensor) -> Tensor | float:
    """Return minus the squared distance between the two closest experts, scaled to length 1.

    `weights` has shape (runs, experts, inputs, outputs).
    """
    if (expert_count := weights.shape[1]) == 1:
        return 0.0
    rows = weights.flatten(2)
    units = rows * _compute_inverse_norms(rows)[..., None]
    # A matrix product with so few rows and so many columns would occupy one GPU multiprocessor.
    cosines = [(units[:, :-shift] * units[:, shift:]).sum(-1) for shift in range(1, expert_count)]
    return 2 * torch.cat(cosines, 1).amax(1) - 2


def _compute_inverse_norms(rows: Tensor) -> Tensor:
    return ((rows * rows).sum(-1) + 1e-12).rsqrt()


def _list_first_steps(graph: TrainingGraph) -> _FirstSteps:
    is_edge = graph.edges.rows != graph.edges.columns
    starts, middles = graph.edges.rows[is_edge], graph.edges.columns[is_edge]
    degrees = starts.bincount(minlength=graph.edges.shape[0])
    return _FirstSteps(starts, middles, (degrees.cumsum(0) - degrees)[middles], degrees[middles])
