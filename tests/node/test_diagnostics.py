from dataclasses import replace

import numpy as np
import pytest
import torch

from ray_fair.core.objectives import substitute_group_names
from ray_fair.data.dataset import TEST, UNKNOWN
from ray_fair.nn.backend import Backend
from ray_fair.node.diagnostics import (
    DegreeBins,
    compute_attack_metrics,
    compute_group_metrics,
    compute_homophily,
    compute_oversmoothing_metrics,
)
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.task import NodeSplit, split_nodes
from tests.node.factories import each_layout, make_dataset, make_node_runner, make_quick_values


def create_test_split(dataset):
    return NodeSplit.from_dataset(dataset, split_nodes(dataset, 1)[TEST], Backend())


@pytest.mark.parametrize("seed", range(4))
def test_degree_bins_match_their_definition(seed):
    dataset = make_dataset(node_count=400, seed=seed)
    graph, test_split = Graph.from_dataset(dataset), create_test_split(dataset)
    logits = torch.randn(len(test_split.nodes), 2, generator=torch.Generator().manual_seed(seed))
    metrics, _ = DegreeBins(graph, test_split).compute_metrics(logits, "strict")

    degrees = graph.build_adjacency().sum(1)[test_split.nodes]
    low, medium = np.percentile(degrees, [33, 67])
    assert metrics["degree_edge_low"] == degrees[degrees <= low].max()
    assert metrics["degree_edge_medium"] == degrees[degrees <= medium].max()
    predictions, groups = logits.argmax(1).numpy(), dataset.sensitive[test_split.nodes]
    bins = {"low": degrees <= low, "medium": (low < degrees) & (degrees <= medium)}
    for name, is_in_bin in (bins | {"high": medium < degrees}).items():
        gap = abs(
            predictions[is_in_bin & (groups == 0)].mean()
            - predictions[is_in_bin & (groups == 1)].mean()
        )
        expected = (
            is_in_bin.sum(),
            (predictions == dataset.labels[test_split.nodes])[is_in_bin].mean(),
            gap,
        )
        actual = [
            metrics[f"test_{metric}_{name}_degree"] for metric in ("nodes", "accuracy", "delta_sp")
        ]
        assert actual == pytest.approx(expected)


def test_empty_degree_bin_has_undefined_metrics():
    output = make_node_runner(replace(make_dataset(), edges=np.empty((0, 2), int))).run(
        make_quick_values()
    )
    assert output.metrics["test_accuracy_low_degree"] == output.metrics["test_accuracy"]
    assert output.metrics["test_nodes_high_degree"] == 0
    assert np.isnan(
        [output.metrics[metric] for metric in ("test_delta_sp_high_degree", "homophily_after")]
    ).all()
    assert output.notes["test_delta_sp_high_degree"] == "undefined: the bin has no node"


def test_attacked_run_uses_degree_bins_of_the_clean_graph():
    clean, attacked = (
        make_node_runner().run(make_quick_values(attack=attack)).metrics
        for attack in ("none", "nifa")
    )
    for name in ("degree_edge_low", "degree_edge_medium", "test_nodes_high_degree"):
        assert clean[name] == attacked[name]
    assert clean["homophily_after"] == clean["homophily_before"] == attacked["homophily_before"]
    assert (attacked["attack_nodes_added"], attacked["attack_edges_added"]) == (5, 20)


def test_attack_statistics_on_a_five_node_graph():
    graph = Graph(
        features=np.array([[1], [-1], [1], [-1], [0]], np.float32),
        edges=np.array([[0, 1], [0, 2], [0, 3], [3, 4]]),
        sensitive=np.array([0, 0, 1, UNKNOWN, 1]),
        serves=np.empty(0, int),
    )
    np.testing.assert_equal(compute_homophily(graph), [1 / 2, 1, 0, np.nan, np.nan])
    edit = Edit(
        added=np.array([[2, 5]]),
        removed=np.array([[0, 1]]),
        features=np.array([[2]], np.float32),
        serves=np.array([1]),
    )
    np.testing.assert_equal(
        compute_homophily(graph.apply_edit(edit)), [0, np.nan, 1 / 2, np.nan, np.nan]
    )
    assert compute_attack_metrics(graph, edit, NodeSplit(np.array([2, 4]), None)) == pytest.approx(
        {
            "homophily_before": 1 / 2,
            "homophily_after": 1 / 4,
            "target_homophily_before": 1 / 2,
            "target_homophily_after": 1 / 4,
            "attack_targets": 3,
            "attack_targets_in_test": 1,
            "attack_feature_distance": 2 / np.sqrt(4 / 5),
        }
    )


@each_layout
def test_feature_distance_of_the_clean_rows_is_one(layout):
    dataset = make_dataset(layout)
    rows = dataset.features if layout == "dense" else dataset.features.toarray()
    edit = Edit(features=rows, serves=np.zeros(len(rows), int))
    metrics = compute_attack_metrics(Graph.from_dataset(dataset), edit, create_test_split(dataset))
    assert metrics["attack_feature_distance"] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_only_nifa_h_decreases_node_homophily(seed):
    runner = make_node_runner(make_dataset(seed=seed))
    graph = Graph.from_dataset(runner.dataset)

    def decreases_homophily(attack):
        edit = Edit.from_output(
            runner.get_output(runner.plan(make_quick_values(attack=attack), seed).parents["attack"])
        )
        return (compute_homophily(graph.apply_edit(edit)) < compute_homophily(graph)).any()

    assert (decreases_homophily("nifa"), decreases_homophily("nifa_h")) == (False, True)


def test_identical_rows_have_zero_spread_across_nodes():
    assert compute_oversmoothing_metrics(torch.tensor([[1.0, 5.0]] * 3)) == {
        "test_spread_across_channels": 2,
        "test_spread_across_nodes": 0,
    }


def test_per_group_metrics_match_their_definition():
    dataset = replace(make_dataset(node_count=400), group_names=("a", "b", "empty"))
    test_split = create_test_split(dataset)
    logits = torch.randn(len(test_split.nodes), 2, generator=torch.Generator().manual_seed(0))
    predictions, expected = logits.argmax(1).numpy(), {}
    for group, name in enumerate("ab"):
        is_in_group = dataset.sensitive[test_split.nodes] == group
        expected[f"test_accuracy[{name}]"] = (predictions == dataset.labels[test_split.nodes])[
            is_in_group
        ].mean()
        expected[f"test_positive_rate[{name}]"] = predictions[is_in_group].mean()
    actual = substitute_group_names(
        compute_group_metrics(logits, test_split, "strict"), dataset.group_names
    )
    assert actual == pytest.approx(expected)
