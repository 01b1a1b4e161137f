from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch

from ray_fair.node.attacks import fate
from ray_fair.node.attacks.params import FATEParams
from ray_fair.node.attacks.surrogate import compute_contrast_weights
from ray_fair.node.graph import Edit, Graph, compute_column_ranges
from ray_fair.node.task import Task, split_nodes
from tests.node.attacks.devices import each_device
from tests.node.attacks.replay import record_draws
from tests.node.factories import (
    FLOAT64_BACKEND,
    assert_equal_to_rounding,
    each_layout,
    make_dataset,
    make_node_runner,
)
from tests.oracles.edge_attacks import (
    build_dense_adjacency,
    compute_fate_gradient,
    select_fate_flips,
)
from tests.oracles.node_models import get_dense_features


@pytest.fixture(autouse=True)
def _small_pair_blocks(monkeypatch):
    monkeypatch.setattr(fate, "_PAIRS_PER_BLOCK", 500)


def make_scaled_task(layout, device, node_count=90):
    dataset = make_dataset(layout, node_count)
    task = Task.from_dataset(dataset, 1, replace(FLOAT64_BACKEND, device=device))
    graph = task.graph.apply_edit(Edit(ranges=compute_column_ranges(task.graph.features)))
    return replace(task, graph=graph), np.concatenate(split_nodes(dataset, 1))


@each_layout
@each_device
def test_factor_product_matches_dense_gradient(layout, device):
    (task, evaluated_nodes) = make_scaled_task(layout, device)
    params = FATEParams(steps=8, hidden=5)
    groups = np.where(np.isin(np.arange(90), evaluated_nodes), task.graph.sensitive, -1)
    with record_draws() as draws:
        model = fate.fit_surrogate(task, params, 0)
        left, right = fate.compute_gradient_factors(
            task, model, compute_contrast_weights(groups == 0, groups == 1)
        )
    adjacency = build_dense_adjacency(task.graph, task.backend)
    reference = compute_fate_gradient(
        task, adjacency, evaluated_nodes, params, np.random.default_rng(0), draws
    )
    assert reference.abs().max() > 1e-3
    assert_equal_to_rounding(left @ right.T, reference)


@each_layout
@pytest.mark.parametrize("budget", [1, 2, 300])
@each_device
def test_flips_match_reference(layout, budget, device):
    (task, evaluated_nodes) = make_scaled_task(layout, device)
    params = FATEParams(budget=budget, steps=8)
    with record_draws() as draws:
        actual = fate.select_flips(task, evaluated_nodes, params, 0)
    reference = select_fate_flips(task, evaluated_nodes, params, np.random.default_rng(0), draws)
    assert [tuple(pair) for pair in actual] == reference
    assert budget < 300 or len(task.graph.flips(actual).removed)


def test_ties_select_the_smaller_pair():
    graph, zeros = Graph.from_dataset(make_dataset(node_count=60)), torch.zeros(60, 2)
    pairs = fate.select_top_pairs(graph, zeros, zeros, 700, np.array([[0, 1]]))
    assert [tuple(pair) for pair in pairs] == list(combinations(range(60), 2))[1:701]


@each_layout
@pytest.mark.parametrize("is_signed", [False, True])
def test_only_paper_protocol_rescales_features(layout, is_signed):
    dataset = make_dataset(layout)
    dataset = replace(dataset, features=dataset.features if is_signed else abs(dataset.features))
    runner, clean = make_node_runner(dataset), Graph.from_dataset(dataset)

    def compute_attacked_graph(protocol):
        values = {"attack": "fate", "attack.steps": 3, "protocol": protocol, "split_seed": 1}
        return clean.apply_edit(
            Edit.from_output(runner.get_output(runner.plan(values).parents["attack"]))
        )

    strict = compute_attacked_graph("strict")
    paper = compute_attacked_graph("paper")
    raw = get_dense_features(clean, FLOAT64_BACKEND)
    scaled = ((raw - raw.amin(0)) / (raw.amax(0) - raw.amin(0))).nan_to_num()
    assert (strict.edges == paper.edges).all()
    assert torch.equal(get_dense_features(strict, FLOAT64_BACKEND), raw)
    assert paper.features.dtype == np.float32
    torch.testing.assert_close(
        get_dense_features(paper, FLOAT64_BACKEND), scaled, rtol=0, atol=1e-6
    )
