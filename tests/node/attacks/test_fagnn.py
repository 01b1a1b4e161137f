from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from ray_fair.core.errors import RunError
from ray_fair.node.attacks.fagnn import predict_labels, sample_cross_group_edges
from ray_fair.node.attacks.params import FAGNNParams
from ray_fair.node.graph import Graph
from ray_fair.node.task import Task
from tests.node.attacks.devices import each_device
from tests.node.attacks.replay import record_draws
from tests.node.factories import FLOAT64_BACKEND, each_layout, make_dataset
from tests.oracles.edge_attacks import predict_fagnn_labels


@each_layout
@each_device
def test_predicted_labels_match_reference(layout, device):
    task, params = (
        Task.from_dataset(make_dataset(layout), 1, replace(FLOAT64_BACKEND, device=device)),
        FAGNNParams(steps=10),
    )
    with record_draws() as draws:
        actual = predict_labels(task, params, 0)
    reference = predict_fagnn_labels(task, params, np.random.default_rng(0), draws)
    assert actual.tolist() == reference.tolist()
    assert 0.2 < actual.mean() < 0.8


@pytest.mark.parametrize("seed", range(4))
def test_samples_exactly_the_cross_group_non_edges(seed):
    graph, rng = (
        Graph.from_dataset(make_dataset(node_count=50, seed=seed)),
        np.random.default_rng(seed),
    )
    labels = rng.integers(2, size=50)
    node_sets = (np.flatnonzero((labels == value) & (graph.sensitive == value)) for value in (0, 1))
    cross_group_pairs = {tuple(sorted(pair)) for pair in product(*node_sets)}
    non_edges = cross_group_pairs - set(map(tuple, graph.edges))
    assert len(non_edges) < len(cross_group_pairs)
    assert (
        set(map(tuple, sample_cross_group_edges(graph, labels, len(non_edges), rng).added))
        == non_edges
    )
    with pytest.raises(RunError, match=f"has {len(non_edges)} unlinked pairs"):
        sample_cross_group_edges(graph, labels, len(non_edges) + 1, rng)
