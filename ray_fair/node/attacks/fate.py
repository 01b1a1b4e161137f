"""FATE (Kang et al. 2024): flip the node pairs with the largest gradient of a surrogate's bias.

The gradient with respect to the adjacency matrix has low rank, so it is stored as two factors of
shape (nodes, rank) and never as an N × N matrix.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import Dataset
from ray_fair.nn.backend import Backend
from ray_fair.nn.losses import binary_cross_entropy
from ray_fair.node.attacks.linear_gcn import LinearGCN, fit_linear_gcn
from ray_fair.node.attacks.params import FATEParams
from ray_fair.node.attacks.surrogate import (
    compute_contrast_weights,
    convert_graphs,
    create_seeded_module,
    require_both_groups,
    require_finite,
)
from ray_fair.node.graph import Edit, Graph, compute_column_ranges, compute_membership_mask
from ray_fair.node.task import Task, split_nodes
from ray_fair.training.optimizer import OptimizerSettings

_WEIGHT_DECAY = 5e-4
_BANDWIDTH = 0.1
_PAIRS_PER_BLOCK = 2**22


def fit_surrogate(task: Task, params: FATEParams, seed: int) -> LinearGCN:
    """Train a linear GCN with one output logit on `task`, and return it with frozen weights."""
    (graph,), width = convert_graphs([task.graph], task.backend), params.hidden
    constructor = partial(LinearGCN, graph.features.shape[1], width, width, has_head=True)
    model = create_seeded_module([constructor], [seed], task.backend)

    def compute_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return binary_cross_entropy(logits[..., 0], labels, weights)

    settings = OptimizerSettings(params.lr, _WEIGHT_DECAY)
    fit_linear_gcn(model, graph, task.train, compute_loss, settings, params.steps)
    return model.requires_grad_(False)


def _compute_bias_gradient(logits: Tensor, group_weights: Tensor) -> Tensor:
    """Return the gradient of the kernel-smoothed parity gap with respect to `logits`."""
    logits = logits.requires_grad_()
    distance = (0.5 - logits.sigmoid()) / _BANDWIDTH
    # An exponential approximation of the Gaussian tail probability.
    tail = torch.exp(-0.4920 * distance**2 - 0.2887 * distance.abs() - 1.1893)
    positive_probabilities = 0.5 + distance.sign() * (tail - 0.5)
    return torch.autograd.grad((group_weights @ positive_probabilities).abs(), logits)[0]


def compute_gradient_factors(
    task: Task, model: LinearGCN, group_weights: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Factorize the gradient of the surrogate's bias with respect to the adjacency matrix A.

    Args:
        task: Holds the current graph.
        model: The fitted surrogate. As in the authors' code, its dropout stays enabled.
        group_weights: Contrast weights of shape (nodes,) that define the parity gap.

    Returns:
        `left` and `right`, each of shape (nodes, 2 · hidden + 4). Entry (u, v) of `left @ right.T`
        is the sum of the derivatives with respect to A[u, v] and A[v, u].

    Raises:
        RunError: If a factor is not finite.
    """
    graph, backend = task.graph, task.backend
    input_map, output_map = model.conv1.get_map(), model.get_output_map()
    assert input_map.bias is not None
    assert output_map.bias is not None
    propagation = backend.to_sparse_matrix(graph.propagation)
    projected = backend.to_tensor(graph.features @ input_map.weight[0].cpu().numpy())
    readout = model.dropout.train()(output_map.weight.mT.expand(1, *projected.shape))[0]
    messages = ((propagation @ projected + input_map.bias) * readout).sum(1, keepdim=True)
    logits = (propagation @ messages + output_map.bias)[:, 0]
    logit_gradient = _compute_bias_gradient(logits, backend.to_tensor(group_weights))[:, None]

    # The gradient with respect to Â is receivers @ sendersᵀ. A flip also changes the degrees of
    # its endpoints, which rescales their rows of Â.
    receivers = torch.cat([logit_gradient, readout * (propagation @ logit_gradient)], 1)
    senders = torch.cat([messages, projected], 1)
    degrees = backend.to_tensor(np.diff(graph.propagation.indptr))[:, None]
    row_gradient = receivers * (propagation @ senders) + senders * (propagation @ receivers)
    degree_gradient = -row_gradient.sum(1, keepdim=True) / (2 * degrees)
    receivers, senders = receivers / degrees.sqrt(), senders / degrees.sqrt()
    ones = torch.ones_like(degree_gradient)
    left = torch.cat([receivers, senders, degree_gradient, ones], 1)
    require_finite(left)
    return left, torch.cat([senders, receivers, ones, degree_gradient], 1)


def select_top_pairs(
    graph: Graph, left: Tensor, right: Tensor, pair_count: int, flipped_pairs: np.ndarray
) -> np.ndarray:
    """Return the pairs (u < v) with the largest first-order gain, with shape (pair_count, 2).

    `left` and `right` come from `compute_gradient_factors`. `flipped_pairs` are excluded.
    Ties are broken in favour of the lexicographically smaller pair.
    """
    node_count = len(graph)
    edge_keys, flipped_keys = graph.edges @ (node_count, 1), flipped_pairs @ (node_count, 1)
    excluded_keys = np.sort(np.append(edge_keys, flipped_keys))
    keys, gains, start = np.empty(0, np.int64), np.empty(0), 0
    while start < node_count:
        stop = start + max(1, _PAIRS_PER_BLOCK // (node_count - start))
        block = right[start:] @ left[start:stop].T.contiguous()
        threshold = gains[-1] if len(gains) == pair_count else -np.inf
        rows = (block.amax(1) > threshold).nonzero()[:, 0]
        candidate_gains = block[rows].cpu().numpy()
        row, column = np.nonzero(candidate_gains > threshold)
        low, high = start + column, start + rows.cpu().numpy()[row]
        candidate_keys = low * node_count + high
        is_addable = (low < high) & ~compute_membership_mask(candidate_keys, excluded_keys)
        keys = np.append(keys, candidate_keys[is_addable])
        keys, gains = _select_top_keys(
            keys, np.append(gains, candidate_gains[row, column][is_addable]), pair_count
        )
        start = stop

    removable_keys = edge_keys[~compute_membership_mask(edge_keys, np.sort(flipped_keys))]
    edge_gradients = (
        (left[removable_keys // node_count] * right[removable_keys % node_count])
        .sum(1)
        .cpu()
        .numpy()
    )
    keys, _ = _select_top_keys(
        np.append(keys, removable_keys), np.append(gains, -edge_gradients), pair_count
    )
    return np.stack(np.divmod(keys, node_count), 1)


def _select_top_keys(
    keys: np.ndarray, gains: np.ndarray, pair_count: int
) -> tuple[np.ndarray, np.ndarray]:
    if len(gains) > pair_count:
        is_candidate = gains >= np.partition(gains, -pair_count)[-pair_count]
        keys, gains = keys[is_candidate], gains[is_candidate]
    order = np.lexsort((keys, -gains))[:pair_count]
    return keys[order], gains[order]


def select_flips(
    task: Task, evaluated_nodes: np.ndarray, params: FATEParams, seed: int
) -> np.ndarray:
    """Return `params.budget` pairs whose flips increase the parity gap on `evaluated_nodes`.

    There are three rounds, each with a new surrogate: one pair, then the remainder in two halves.

    Raises:
        RunError: If `evaluated_nodes` lacks a group, or a surrogate diverges.
    """
    clean_graph, groups = task.graph, task.graph.sensitive[evaluated_nodes]
    require_both_groups(groups, "labelled")
    group_weights = np.zeros(len(clean_graph))
    group_weights[evaluated_nodes] = compute_contrast_weights(groups == 0, groups == 1)
    flipped_pairs = np.empty((0, 2), np.int64)
    round_sizes = (1, params.budget // 2, (params.budget - 1) // 2)
    for round_index, pair_count in enumerate(size for size in round_sizes if size > 0):
        task = replace(task, graph=clean_graph.apply_edit(clean_graph.flips(flipped_pairs)))
        model = fit_surrogate(task, params, derive_seed(seed, round_index))
        factors = compute_gradient_factors(task, model, group_weights)
        flipped_pairs = np.concatenate(
            [flipped_pairs, select_top_pairs(task.graph, *factors, pair_count, flipped_pairs)]
        )
    return flipped_pairs


def compute_edit(
    context: StageContext,
    *,
    data: StageOutput,
    params: FATEParams,
    protocol: Protocol,
    split: int | None,
    seed: int,
) -> StageOutput:
    """Stage entry point: return the flips. Under `paper`, the `Edit` also rescales the features."""
    dataset = Dataset.from_arrays(data.arrays)
    task = Task.from_dataset(dataset, split, Backend(context.device))
    ranges = compute_column_ranges(task.graph.features)
    task = replace(task, graph=task.graph.apply_edit(Edit(ranges=ranges)))
    evaluated_nodes = np.concatenate(split_nodes(dataset, split))
    edit = task.graph.flips(
        select_flips(task, evaluated_nodes, params, derive_seed(seed, "surrogate"))
    )
    return (replace(edit, ranges=ranges) if protocol == "paper" else edit).to_output()
