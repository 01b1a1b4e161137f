"""The graphs and labels of all runs of a batch, as device tensors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from torch import Tensor

from ray_fair.core.registry import Protocol
from ray_fair.nn.backend import Backend
from ray_fair.nn.blocks import build_input
from ray_fair.nn.cache import ConstantCache
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.sparse import map_distinct
from ray_fair.node.graph import Graph
from ray_fair.node.task import Task


class GraphConverter:
    """Converts each `Graph` to a `GraphInput` once, so that runs share its device tensors.

    Args:
        get_adjacency: Returns the model's adjacency matrix of a graph.
        backend: The device and dtype of the tensors.
    """

    def __init__(
        self, get_adjacency: Callable[[Graph], sparse.csr_array], backend: Backend
    ) -> None:
        self._get_adjacency, self._backend = get_adjacency, backend
        self._inputs: WeakKeyDictionary[Graph, GraphInput] = WeakKeyDictionary()

    def convert(self, graph: Graph) -> GraphInput:
        """Return the `GraphInput` of `graph`, which is cached for the lifetime of `graph`."""
        if graph not in self._inputs:
            self._inputs[graph] = GraphInput(
                self._get_adjacency(graph), graph.features, graph.sensitive, self._backend
            )
        return self._inputs[graph]


class BatchNodes:
    """A set of nodes in each run. Its tensors have shape (runs, nodes), padded to the longest run.

    Attributes:
        nodes: The node indices.
        inputs: The arguments with which the model's `forward` computes these nodes' logits.
    """

    def __init__(self, nodes: NodeSet, hop_count: int) -> None:
        self.nodes, self.inputs = nodes, build_input(nodes, hop_count)

    @property
    def weights(self) -> Tensor:
        """Weights that average over each run's nodes, with weight 0 for padding."""
        return self.nodes.mean_weights

    @property
    def groups(self) -> Tensor:
        """Each node's sensitive group: -1 for unknown groups and for padding."""
        return self.nodes.sensitive

    @cached_property
    def known_group_weights(self) -> Tensor:
        """Weights that average over each run's nodes whose group is known."""
        return self.nodes.make_mean_weights(self.groups >= 0)


class LabelledNodes(BatchNodes):
    """Nodes with their class indices. `labels` has shape (runs, nodes), and is 0 for padding."""

    def __init__(self, nodes: NodeSet, hop_count: int, labels: Sequence[Tensor]) -> None:
        super().__init__(nodes, hop_count)
        self.labels = labels[0].new_zeros(len(labels), nodes.size)
        for row, run_labels in zip(self.labels, labels, strict=True):
            row[: len(run_labels)] = run_labels


class TrainingBatch(ConstantCache):
    """The training data of a batch: one task and one seed per run.

    Attributes:
        val_count: The number of validation nodes, which must be equal in all runs.
        hop_count: The number of blocks in the `inputs` of each node set.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[int],
        protocol: Protocol,
        converter: GraphConverter,
        hop_count: int,
    ) -> None:
        self.tasks, self.seeds, self.protocol, self.hop_count = tasks, seeds, protocol, hop_count
        self.graphs = [converter.convert(task.graph) for task in tasks]
        self.val_count = len(tasks[0].val.nodes)

    @cached_property
    def train(self) -> LabelledNodes:
        """The training nodes, with their labels."""
        nodes = NodeSet(self.graphs, [task.train.nodes for task in self.tasks])
        return LabelledNodes(
            nodes, self.hop_count, [task.train.truth.labels for task in self.tasks]
        )

    @cached_property
    def val(self) -> BatchNodes:
        """The validation nodes. Only the trainer reads their labels."""
        return self._create_batch_nodes([task.val.nodes for task in self.tasks])

    @cached_property
    def all_nodes(self) -> BatchNodes:
        """All nodes of each graph, including injected ones."""
        return self._create_batch_nodes([graph.all_nodes for graph in self.graphs])

    @cached_property
    def train_and_val(self) -> BatchNodes:
        """The rows of `train`, its padding included, followed by the validation nodes."""
        padded_train_size = self.train.nodes.size

        def concatenate_nodes(train: np.ndarray, val: np.ndarray) -> np.ndarray:
            return np.concatenate([np.pad(train, (0, padded_train_size - len(train)), "edge"), val])

        val_nodes = [task.val.nodes for task in self.tasks]
        return self._create_batch_nodes(
            map_distinct(concatenate_nodes, self.train.nodes.indices, val_nodes)
        )

    def _create_batch_nodes(self, indices: Sequence[np.ndarray]) -> BatchNodes:
        return BatchNodes(NodeSet(self.graphs, indices), self.hop_count)
