from dataclasses import replace

import numpy as np
import pytest
import torch

from ray_fair.data.dataset import TEST, UNKNOWN
from ray_fair.nn.random import RunGenerators
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.task import split_nodes
from tests.harness import needs_cuda
from tests.node.factories import (
    GCN_VALUES,
    NIFA_VALUES,
    each_layout,
    each_victim,
    make_dataset,
    make_node_runner,
)


def test_unlabelled_and_injected_nodes_only_pass_messages():
    labels = np.random.default_rng(0).permutation([0] * 20 + [1] * 16 + [UNKNOWN] * 24)
    dataset = replace(make_dataset(node_count=60), labels=labels, sensitive=np.arange(60) % 2)
    assert sorted(np.concatenate(split_nodes(dataset, 1))) == np.flatnonzero(labels >= 0).tolist()
    clean = make_node_runner(dataset).run(GCN_VALUES)
    attacked = make_node_runner(dataset).run({**GCN_VALUES, **NIFA_VALUES, "attack.nodes": 3})
    assert attacked.metrics["test_accuracy"] in np.arange(10) / 9
    features = dataset.features + (labels == UNKNOWN)[:, None]
    shifted = make_node_runner(replace(dataset, features=features)).run(GCN_VALUES)
    assert len({output.curves["train_loss"][0] for output in (clean, attacked, shifted)}) == 3


@each_victim
def test_group_without_positives_has_undefined_gap_and_a_note(victim):
    dataset = make_dataset()
    test_nodes = split_nodes(dataset, 1)[TEST]
    dataset.labels[test_nodes[dataset.sensitive[test_nodes] == 1]] = 0
    output = make_node_runner(dataset).run(victim)
    assert np.isnan(output.metrics["test_delta_eo_pos"])
    assert output.notes["test_delta_eo_pos"] == "undefined: group 1 has no node of class 1"
    assert output.notes["test_delta_eo"].startswith("partial")


@each_victim
def test_divergence_gives_an_error_without_metrics(victim):
    output = make_node_runner().run({**victim, "model.lr": 1e30})
    assert "model.lr" in output.error
    assert not output.metrics


@each_victim
def test_constant_predictor_is_collapsed(victim):
    featureless = replace(
        make_dataset(), features=np.zeros((160, 3), np.float32), edges=np.empty((0, 2), int)
    )
    assert make_node_runner(featureless).run(victim).collapsed
    trained = make_node_runner().run(victim)
    assert not trained.collapsed
    assert trained.metrics["test_accuracy"] > 0.7


def test_three_classes_and_groups_leave_only_binary_metrics_undefined():
    output = make_node_runner(make_dataset(class_count=3, group_count=3, node_count=400)).run(
        GCN_VALUES
    )
    undefined = {name for name, value in output.metrics.items() if np.isnan(value)}
    assert undefined == {"val_delta_eo_pos", "test_delta_eo_pos"} <= set(output.notes)


@pytest.mark.parametrize("seed", range(5))
def test_edit_changes_exactly_its_edges(seed):
    rng, graph = (
        np.random.default_rng(seed),
        Graph.from_dataset(make_dataset(node_count=30, seed=seed)),
    )
    before = graph.build_adjacency().toarray()
    pairs = rng.permutation(np.argwhere(np.triu(np.ones_like(before), 1)))[:60]
    is_edge = before[*pairs.T] == 1
    edit = Edit.from_output(Edit(added=pairs[~is_edge], removed=pairs[is_edge]).to_output())
    changed = np.argwhere(np.triu(graph.apply_edit(edit).build_adjacency().toarray() != before))
    assert changed.tolist() == sorted(pairs.tolist())
    assert (graph.build_adjacency().toarray() == before).all()


@needs_cuda
@each_victim
@each_layout
def test_cuda_matches_cpu(victim, layout, monkeypatch):
    """The devices' generators differ, so both read one attack and constant Gumbel noise."""
    cpu, cuda = (
        make_node_runner(make_dataset(layout), device=device) for device in ("cpu", "cuda")
    )
    cuda.outputs = cpu.outputs

    def draw_constant_noise(generators, *shape):
        run_count = len(generators.generators)
        return torch.full((run_count, *shape), 0.8, device=generators.backend.device)

    cpu.get_output(cpu.plan({**victim, **NIFA_VALUES}).parents["attack"])
    monkeypatch.setattr(RunGenerators, "draw_uniform", draw_constant_noise)
    expected, actual = (
        runner.run({**victim, **NIFA_VALUES}).curves["val_accuracy"] for runner in (cpu, cuda)
    )
    assert actual == pytest.approx(expected, abs=0.07)
