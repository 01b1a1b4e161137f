"""FA-GNN (Hussain et al. 2022), strategy DD: connect nodes that differ in label and group."""

from functools import partial

import numpy as np
import torch

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import Dataset
from ray_fair.nn.backend import Backend
from ray_fair.nn.blocks import build_input
from ray_fair.nn.losses import cross_entropy
from ray_fair.nn.nodes import NodeSet
from ray_fair.node.attacks.linear_gcn import LinearGCN, fit_linear_gcn
from ray_fair.node.attacks.params import FAGNNParams
from ray_fair.node.attacks.surrogate import convert_graphs, create_seeded_module, require_finite
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.task import Task
from ray_fair.training.optimizer import OptimizerSettings


def predict_labels(task: Task, params: FAGNNParams, seed: int) -> np.ndarray:
    """Return a label per node: the true one for training nodes, and otherwise a surrogate's.

    Raises:
        RunError: If the surrogate diverges.
    """
    (graph,) = convert_graphs([task.graph], task.backend)
    constructor = partial(LinearGCN, graph.features.shape[1], 2, params.hidden)
    model = create_seeded_module([constructor], [seed], task.backend)
    settings = OptimizerSettings(params.lr)
    fit_linear_gcn(model, graph, task.train, cross_entropy, settings, params.steps)
    with torch.no_grad():
        logits = model(*build_input(NodeSet([graph], [graph.all_nodes]), 2))[0, : len(task.graph)]
    require_finite(logits)
    predictions = logits.argmax(1).cpu().numpy()
    predictions[task.train.nodes] = task.train.truth.labels.cpu().numpy()
    return predictions


def sample_cross_group_edges(
    graph: Graph, labels: np.ndarray, edge_count: int, rng: np.random.Generator
) -> Edit:
    """Return an `Edit` that adds `edge_count` uniformly sampled non-edges.

    Each connects a node with label = group = 1 to a node with label = group = 0.

    Raises:
        RunError: If there are fewer than `edge_count` such non-edges.
    """
    row_nodes, column_nodes = (
        np.flatnonzero((labels == value) & (graph.sensitive == value)) for value in (1, 0)
    )
    edges = graph.build_adjacency()[row_nodes][:, column_nodes].tocoo()
    edge_indices = np.sort(edges.row.astype(np.int64) * len(column_nodes) + edges.col)
    non_edge_count = len(row_nodes) * len(column_nodes) - len(edge_indices)
    if non_edge_count < edge_count:
        raise RunError(
            f"FA-GNN has {non_edge_count} unlinked pairs between class 1 of group 1 and class 0 of"
            f" group 0, fewer than attack.budget={edge_count}. Decrease attack.budget."
        )
    indices = rng.choice(non_edge_count, edge_count, replace=False)
    # Convert indices among the non-edges to indices among all pairs, by skipping existing edges.
    indices += np.searchsorted(edge_indices - np.arange(len(edge_indices)), indices, side="right")
    rows, columns = np.divmod(indices, len(column_nodes))
    return Edit(added=np.sort(np.stack([row_nodes[rows], column_nodes[columns]], 1)))


def compute_edit(
    context: StageContext, *, data: StageOutput, params: FAGNNParams, split: int | None, seed: int
) -> StageOutput:
    """Stage entry point: return the `Edit` that adds `params.budget` edges."""
    task = Task.from_dataset(Dataset.from_arrays(data.arrays), split, Backend(context.device))
    labels = predict_labels(task, params, derive_seed(seed, "surrogate"))
    return sample_cross_group_edges(
        task.graph, labels, params.budget, create_rng(seed, "wiring")
    ).to_output()
