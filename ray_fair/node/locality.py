"""Node reordering that gives neighbours nearby indices, for better CPU cache locality."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse.csgraph import depth_first_order

from ray_fair.nn.sparse import map_distinct
from ray_fair.node.graph import Graph
from ray_fair.node.task import NodeSplit, Task


def renumber_tasks(tasks: Sequence[Task]) -> list[Task]:
    """Return isomorphic tasks with nodes in depth-first order. Shared graphs remain shared."""
    renumbered = map_distinct(_renumber_graph, [task.graph for task in tasks])
    return [
        replace(
            task,
            graph=graph,
            train=_renumber_split(task.train, new_indices),
            val=_renumber_split(task.val, new_indices),
        )
        for task, (graph, new_indices) in zip(tasks, renumbered, strict=True)
    ]


def _renumber_graph(graph: Graph) -> tuple[Graph, np.ndarray]:
    """Return the reordered graph and each node's new index. Injected nodes remain last."""
    original_count = len(graph) - len(graph.serves)
    adjacency = graph.propagation[:original_count, :original_count]
    start = np.diff(adjacency.indptr).argmax()
    visited = depth_first_order(adjacency, start, return_predecessors=False)
    order = np.concatenate([visited, np.setdiff1d(np.arange(len(graph)), visited)])
    new_indices = order.argsort()
    edges = np.sort(new_indices[graph.edges], 1)
    features, sensitive = graph.features[order], graph.sensitive[order]
    return replace(graph, features=features, edges=edges, sensitive=sensitive), new_indices


def _renumber_split(split: NodeSplit, new_indices: np.ndarray) -> NodeSplit:
    rows = new_indices[split.nodes].argsort()
    return NodeSplit(new_indices[split.nodes[rows]], split.truth.select_rows(rows))
