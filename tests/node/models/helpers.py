"""Small tasks and parameters for the node models, and assertions on their results."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ray_fair.core.stages import StageContext
from ray_fair.node.graph import Edit
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.task import Task
from ray_fair.node.training import NodeRun, create_model, train_models
from tests.node.factories import FLOAT64_BACKEND, make_dataset

each_model = pytest.mark.parametrize("name", VICTIMS)

_STEP_COUNT_NAMES = "m_epochs", "c_epochs", "d_epochs", "g_epochs"
_SMALL_VALUES = {
    "hidden": 20,
    "epochs": 3,
    "lr": 0.02,
    "estimator_epochs": 10,
    "masks": 3,
    **dict.fromkeys(_STEP_COUNT_NAMES, 1),
}
TWO_STEPS_PER_PHASE = {"estimator_epochs": 20, **dict.fromkeys(_STEP_COUNT_NAMES, 2)}
"""Parameters under which the fair models repeat each of their inner loops."""


def make_params(name, **values):
    """Return small parameters of model `name`. Unknown keys of `values` are ignored."""
    params_class = VICTIMS[name].params
    values = _SMALL_VALUES | values
    return params_class(**{key: values[key] for key in values.keys() & params_class.model_fields})


def inject_nodes(graph, node_count=3, seed=0):
    """Return `graph` with `node_count` injected nodes of degree 4, and as many edges removed."""
    rng = np.random.default_rng(seed)
    neighbours = [rng.choice(len(graph), 4, replace=False) for _ in range(node_count)]
    injected = len(graph) + np.arange(node_count).repeat(4)
    features = np.zeros((node_count, graph.features.shape[1]), np.float32)
    features[:, :6] = rng.integers(1, 4, (node_count, 6))
    edit = Edit(
        added=np.stack([np.concatenate(neighbours), injected], 1),
        removed=graph.edges[seed : seed + node_count],
        features=features,
        serves=np.arange(node_count) % 2,
    )
    return graph.apply_edit(edit)


def mask_training_nodes(task, stride=3):
    return replace(task, train=task.train.exclude_nodes(task.train.nodes[::stride]))


def make_task(layout="dense", backend=FLOAT64_BACKEND, **options):
    """Return a task on an attacked graph. Some labelled nodes have no group, or are masked."""
    dataset = make_dataset(layout, **options)
    dataset = replace(dataset, split=np.arange(len(dataset.labels)) % 3)
    task = Task.from_dataset(dataset, None, backend)
    return mask_training_nodes(replace(task, graph=inject_nodes(task.graph)))


def remove_inter_group_edges(graph):
    endpoint_groups = graph.sensitive[graph.edges]
    return replace(graph, edges=graph.edges[endpoint_groups.sum(1) != 1])


def lower_row_thresholds(monkeypatch):
    """Make small graphs use the node padding and unit pruning of graphs above 2,048 nodes."""
    monkeypatch.setattr("ray_fair.nn.nodes._MIN_PADDED_ROWS", 1)
    monkeypatch.setattr("ray_fair.nn.linear._MIN_PRUNED_ROWS", 1)


def train_runs(name, runs, protocol="strict", context=None):
    models = [create_model(VICTIMS[name].load_entry(), run) for run in runs]
    return train_models(
        models, runs, protocol, context or StageContext(runs[0].task.backend.device)
    )


def train_single_run(name, task, protocol="strict", **values):
    (fit,) = train_runs(name, [NodeRun(task, make_params(name, **values), 1)], protocol)
    return fit


def summarize_fit(fit, graph):
    """Return every number of `fit` on `graph`, in a form that `assert_close` compares."""
    nodes = np.arange(len(graph))
    return {
        "epoch": fit.epoch,
        "curves": {name: torch.tensor(np.array(curve)) for name, curve in fit.curves.items()},
        "logits": fit.logits(graph, nodes),
        "hidden": fit.hidden and fit.hidden(graph, nodes),
    }


def assert_equal_fits(actual_fits, expected_fits, runs, rtol=1e-8, atol=1e-10):
    for actual, expected, run in zip(actual_fits, expected_fits, runs, strict=True):
        summaries = (summarize_fit(fit, run.task.graph) for fit in (actual, expected))
        torch.testing.assert_close(*summaries, rtol=rtol, atol=atol, equal_nan=True)
        assert actual.notes == expected.notes
