"""Factories of small generated graphs, and configurations that train in milliseconds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

from ray_fair.core.configuration import get_parameter_names
from ray_fair.core.yaml_loader import read_yaml
from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.targets import connect_injected_nodes
from ray_fair.node.task import Task, split_nodes
from ray_fair.pipelines import node_plan, transfer_plan
from ray_fair.spaces.includes import list_shipped_spaces
from tests.harness import InMemoryRunner

FLOAT64_BACKEND = Backend(dtype=torch.float64)
GCN_VALUES = {"model": "gcn", "model.epochs": 15, "model.hidden": 8, "model.lr": 0.02}
FAIRVGNN_VALUES = {
    **GCN_VALUES,
    "model": "fairvgnn",
    "model.epochs": 6,
    "model.d_epochs": 2,
    "model.g_epochs": 2,
    "model.c_epochs": 3,
}
NIFA_VALUES = {
    "attack": "nifa",
    "attack.nodes": 5,
    "attack.degree": 4,
    "attack.hidden": 8,
    "attack.samples": 3,
    "attack.uncertainty_steps": 5,
    "attack.uncertainty_lr": 0.02,
    "attack.rounds": 2,
    "attack.steps": 4,
    "attack.lr": 0.02,
}
_QUICK_VALUES = {
    **read_yaml(list_shipped_spaces()["nifa_main"].parent / "shared" / "node_quick.yaml"),
    "model.epochs": 8,
    "model.lr": 0.03,
    "model.d_epochs": 1,
    "model.g_epochs": 1,
    "model.c_epochs": 2,
    "model.estimator_epochs": 2,
    "attack.nodes": 5,
    "attack.degree": 4,
    "attack.budget": 12,
    "attack.steps": 4,
    "attack.uncertainty_steps": 3,
    "defense.nodes": 7,
    "defense.degree": 6,
    "defense.steps": 4,
    "defense.uncertainty_steps": 3,
}

each_victim = pytest.mark.parametrize(
    "victim", [GCN_VALUES, FAIRVGNN_VALUES], ids=lambda v: v["model"]
)
each_layout = pytest.mark.parametrize("layout", ["dense", "sparse"])


def make_dataset(layout="dense", node_count=160, class_count=2, group_count=2, seed=0):
    """Return a dataset with missing labels and groups, an isolated node and one float column."""
    rng = np.random.default_rng(seed)
    labels, sensitive = (
        rng.integers(class_count, size=node_count),
        rng.integers(group_count, size=node_count),
    )
    feature_count, poisson_rate = (12, 1.0) if layout == "dense" else (240, 0.012)
    is_class_feature = np.arange(feature_count) % class_count == labels[:, None]
    features = rng.poisson(poisson_rate * (0.2 + 2 * is_class_feature)).astype(np.float32)
    features[:, 0] = sensitive + rng.normal(size=node_count)
    pairs = np.unique(np.sort(rng.integers(node_count - 1, size=(3 * node_count, 2)), 1), axis=0)
    is_kept = (labels[pairs[:, 0]] == labels[pairs[:, 1]]) | (rng.random(len(pairs)) < 0.2)
    labels[rng.random(node_count) < 0.15] = UNKNOWN
    sensitive[rng.random(node_count) < (0.02 if layout == "dense" else 0.15)] = UNKNOWN
    return Dataset(
        features=features if layout == "dense" else sparse.csr_array(features),
        edges=pairs[is_kept & (pairs[:, 0] < pairs[:, 1])],
        labels=labels,
        sensitive=sensitive,
        class_names=tuple(map(str, range(class_count))),
        group_names=tuple(map(str, range(group_count))),
    )


def make_node_runner(dataset=None, **options):
    """Return an in-memory runner of node classification on `dataset`."""
    return InMemoryRunner(dataset or make_dataset(), node_plan, **options)


def make_quick_values(**choices):
    """Return `choices`, with small values for the parameters of the selected methods."""
    names = [
        f"{key}.{name}"
        for key, choice in {**node_plan.DEFAULT_CHOICES, **choices}.items()
        if key in transfer_plan.CATALOGS
        for name in get_parameter_names(transfer_plan.CATALOGS[key][choice].params)
    ]
    return choices | {name: _QUICK_VALUES[name] for name in names if name in _QUICK_VALUES}


def randomize_labels(dataset, split_indices, split_seed=1):
    """Return `dataset` with random labels in each of `split_indices` (TRAIN, VAL or TEST)."""
    nodes = np.concatenate(
        [split_nodes(dataset, split_seed)[split_index] for split_index in split_indices]
    )
    labels = dataset.labels.copy()
    labels[nodes] = np.random.default_rng(0).integers(2, size=len(nodes))
    return replace(dataset, labels=labels)


def make_injection_structure(graph):
    """Return an edit that injects 3 nodes of degree 4, with zero features."""
    candidates = [np.flatnonzero(graph.sensitive == group) for group in (0, 1)]
    return connect_injected_nodes(graph, candidates, 3, 4, np.random.default_rng(0))


def make_injected_task(layout, backend=FLOAT64_BACKEND, **options):
    """Return a task whose graph has injected nodes, which have no self-loops."""
    task = Task.from_dataset(make_dataset(layout, **options), 1, backend)
    structure = make_injection_structure(task.graph)
    structure.features[:, :6] = 1
    return Task(
        graph=task.graph.apply_edit(structure), train=task.train, val=task.val, backend=backend
    )


def assert_equal_to_rounding(actual, expected):
    """Assert equality up to float64 rounding errors."""
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10)
