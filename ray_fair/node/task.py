"""The training and validation data of a run, and the split of a dataset's nodes."""

from dataclasses import dataclass, field

import numpy as np

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import create_rng
from ray_fair.core.stages import StageContext
from ray_fair.data.dataset import TEST, TRAIN, UNKNOWN, VAL, Dataset
from ray_fair.metrics.node import GroundTruth
from ray_fair.nn.backend import Backend
from ray_fair.node.graph import Graph


@dataclass(frozen=True, eq=False)
class NodeSplit:
    """The training, validation or test nodes, in ascending order, with their labels and groups."""

    nodes: np.ndarray
    truth: GroundTruth

    @classmethod
    def from_dataset(cls, dataset: Dataset, nodes: np.ndarray, backend: Backend) -> NodeSplit:
        """Return `nodes` with their labels and groups from `dataset`, as tensors on `backend`."""
        labels, groups = dataset.labels[nodes], dataset.sensitive[nodes]
        class_count, group_count = len(dataset.class_names), len(dataset.group_names)
        return cls(
            nodes,
            GroundTruth(
                backend.to_index_tensor(labels),
                backend.to_index_tensor(groups),
                class_count,
                group_count,
            ),
        )

    def exclude_nodes(self, nodes: np.ndarray) -> NodeSplit:
        """Return a copy that excludes `nodes`."""
        rows = np.flatnonzero(~np.isin(self.nodes, nodes))
        return NodeSplit(self.nodes[rows], self.truth.select_rows(rows))


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """The input of a model, an attack or a defense, without the test labels."""

    graph: Graph
    train: NodeSplit
    val: NodeSplit
    backend: Backend
    context: StageContext = field(default_factory=StageContext)
    """Stores the checkpoints of long computations."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, split_seed: int | None, backend: Backend) -> Task:
        """Return the task for the split that `split_nodes(dataset, split_seed)` gives."""
        train, val, _ = split_nodes(dataset, split_seed)
        return cls(
            graph=Graph.from_dataset(dataset),
            train=NodeSplit.from_dataset(dataset, train, backend),
            val=NodeSplit.from_dataset(dataset, val, backend),
            backend=backend,
        )


def split_nodes(dataset: Dataset, split_seed: int | None) -> list[np.ndarray]:
    """Return the sorted indices of the training, validation and test nodes.

    Args:
        dataset: The dataset whose labelled nodes are split.
        split_seed: The seed of a random 50/25/25 split of the nodes with a known label and group,
            or None to use `dataset.split`.

    Raises:
        RunError: One of the three sets is empty.
    """
    is_labelled = dataset.labels != UNKNOWN
    if split_seed is None:
        splits = [
            np.flatnonzero(is_labelled & (dataset.split == code)) for code in (TRAIN, VAL, TEST)
        ]
    else:
        eligible = np.flatnonzero(is_labelled & (dataset.sensitive != UNKNOWN))
        boundaries = [len(eligible) // 2, 3 * len(eligible) // 4]
        splits = np.split(create_rng(split_seed, "split").permutation(eligible), boundaries)
    for name, nodes in zip(("train", "val", "test"), splits, strict=True):
        if not len(nodes):
            raise RunError(f"The split has no labelled node in {name}. Add one, or set split_seed.")
    return [np.sort(nodes) for nodes in splits]
