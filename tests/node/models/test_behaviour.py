"""The documented behaviour of the node models, and snapshots of their outputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

from ray_fair.data.sources import load_dataset
from ray_fair.nn.backend import Backend
from ray_fair.nn.blocks import build_input
from ray_fair.nn.module import stack_modules
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.nn.random import RunGenerators
from ray_fair.node.fit import Diverged
from ray_fair.node.graph import Graph
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.models.fairgat import FairGATConv
from ray_fair.node.models.fairvgnn import MaskGenerator
from tests.harness import assert_matches_snapshot, require_real_data
from tests.node.factories import FAIRVGNN_VALUES, FLOAT64_BACKEND, each_layout, make_node_runner
from tests.node.models.helpers import (
    TWO_STEPS_PER_PHASE,
    each_model,
    make_task,
    remove_inter_group_edges,
    train_single_run,
)


def test_mlp_ignores_the_edges():
    task = make_task()
    edgeless_task = replace(task, graph=replace(task.graph, edges=task.graph.edges[:0]))
    assert train_single_run("mlp", task).curves == train_single_run("mlp", edgeless_task).curves


@pytest.mark.parametrize(("min_epochs", "patience", "epoch_count"), [(10, 3, 12), (2, 7, 8)])
@pytest.mark.parametrize("name", ["gcn", "sgc"])
def test_early_stopping_requires_min_epochs_and_patience(name, min_epochs, patience, epoch_count):
    values = {"epochs": 50, "lr": 1e-12, "min_epochs": min_epochs, "patience": patience}
    assert len(train_single_run(name, make_task(), **values).curves["val_accuracy"]) == epoch_count


@each_model
def test_divergence_is_reported(name):
    assert isinstance(train_single_run(name, make_task("dense", Backend()), lr=1e39), Diverged)


@each_model
@each_layout
def test_no_edges_and_zero_features_give_finite_logits(name, layout):
    task = make_task(layout, Backend())
    zeros = np.zeros(task.graph.features.shape, np.float32)
    features = zeros if layout == "dense" else sparse.csr_array(zeros)
    empty_graph = replace(task.graph, edges=task.graph.edges[:0], features=features)
    fit = train_single_run(name, replace(task, graph=empty_graph), epochs=2)
    for graph in (empty_graph, task.graph):
        assert fit.logits(graph, np.arange(len(graph))).isfinite().all()


def test_fairsin_adds_a_note_without_inter_group_edges():
    task = make_task()
    intra_group_graph = remove_inter_group_edges(task.graph)
    assert (
        "no_inter_edges"
        in train_single_run("fairsin", replace(task, graph=intra_group_graph)).notes
    )
    assert "no_inter_edges" not in train_single_run("fairsin", task).notes


def test_fairgnn_thresholds_apply_only_under_paper():
    def train_fairgnn(protocol, min_accuracy):
        values = {"epochs": 40, "lr": 0.002, "min_accuracy": min_accuracy, "min_auc": 0.0}
        return train_single_run("fairgnn", make_task(), protocol, **values)

    strict = train_fairgnn("strict", 0.0)
    unmet, met = train_fairgnn("paper", 1.0), train_fairgnn("paper", 0.0)
    assert (unmet.epoch, list(unmet.notes)) == (strict.epoch, ["below_thresholds"])
    gaps = np.add(met.curves["val_delta_sp"], met.curves["val_delta_eo_pos"])
    assert (met.epoch, met.notes) == (gaps.argmin(), {})
    assert met.epoch != strict.epoch


def test_fairvgnn_accuracy_tolerance_applies_only_under_strict():
    values = {
        **FAIRVGNN_VALUES,
        "model.epochs": 20,
        "model.lr": 0.005,
        "model.fairness_weight": 1e3,
    }
    runner, accuracy_loss = make_node_runner(), {}
    for protocol in ("strict", "paper"):
        runs = [runner.plan({**values, "protocol": protocol}, seed) for seed in range(6)]
        accuracy_loss[protocol] = max(
            max(output.curves["val_accuracy"]) - output.metrics["val_accuracy"]
            for output in runner.train(runs)
        )
    assert accuracy_loss["strict"] <= 0.02 < accuracy_loss["paper"]


def test_fairvgnn_masks_have_the_distribution_of_gumbel_softmax():
    torch.manual_seed(0)
    generator = stack_modules([MaskGenerator(3, 40_000)], RunGenerators([1], FLOAT64_BACKEND))
    generator.logits.data *= 2
    (noise,) = generator.draw_noise(1)
    logits = generator.logits[0].T.expand(40_000, -1, -1)
    expected = torch.nn.functional.gumbel_softmax(logits)[..., 0]
    actual = generator(noise)[0]
    torch.testing.assert_close(actual.sort(0).values, expected.sort(0).values, rtol=0, atol=0.03)


def compute_fairgat_attention(graph, alpha_max, score_scale=1.0):
    """Return a layer's attention matrix, by passing one-hot rows through its aggregation."""
    node_count = len(graph)
    conv = stack_modules(
        [FairGATConv(node_count, node_count, alpha_max, 1.0)], RunGenerators([1], FLOAT64_BACKEND)
    )
    conv.weight.data[0] = torch.eye(node_count)
    conv.attention.data *= score_scale
    graph_input = GraphInput(
        graph.propagation, np.eye(node_count), graph.sensitive, FLOAT64_BACKEND
    )
    x, (block,) = build_input(NodeSet([graph_input], [graph_input.all_nodes]), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "ray_fair.node.models.fairgat.compute_channel_deviations", lambda h, weights: 1.0
        )
        return conv(x, block)[0].detach().numpy()


def sum_inter_group_attention(graph, attention):
    """Return the total inter-group attention of each node that has an inter-group edge."""
    is_inter_group = (graph.sensitive[:, None] + graph.sensitive == 1) & (
        graph.propagation.toarray() > 0
    )
    return (attention * is_inter_group).sum(1)[is_inter_group.any(1)]


@pytest.mark.parametrize("seed", range(3))
def test_fairgat_attention_is_normalized_with_fixed_inter_group_total(seed):
    torch.manual_seed(seed)
    graph = make_task("sparse", seed=seed).graph
    attention = compute_fairgat_attention(graph, 0.3, score_scale=200)
    assert attention.sum(1) == pytest.approx(1)
    assert sum_inter_group_attention(graph, attention) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("edges", "expected_total"),
    [([(0, 2), (1, 3)], 1 / 2), ([(0, 2), (1, 2)], 2 / 3), ([(0, 2)], 0.75)],
)
def test_fairgat_inter_group_total_depends_on_the_boundary_node_fractions(edges, expected_total):
    groups = np.array([0, 0, 1, 1])
    graph = Graph(features=np.eye(4), edges=np.array(edges), sensitive=groups, serves=groups[:0])
    attention = compute_fairgat_attention(graph, 0.75)
    assert sum_inter_group_attention(graph, attention) == pytest.approx(expected_total)


def test_fairgat_scales_each_channel_to_eta():
    task = make_task()
    hidden = train_single_run("fairgat", task, eta=0.5).hidden(
        task.graph, np.arange(len(task.graph))
    )
    assert hidden.std(0, correction=0).tolist() == pytest.approx([0.5] * hidden.shape[1])


@each_model
def test_matches_snapshot(name):
    snapshot_values = []
    shared_values = {"epochs": 5, "lr": 0.005, "eps": 0.2, "selection": "last"}
    for layout, values in (("dense", {}), ("sparse", {"dropout": 0.3, "weight_decay": 0.01})):
        task = make_task(layout, Backend())
        fit = train_single_run(name, task, **shared_values, **TWO_STEPS_PER_PHASE, **values)
        snapshot_values += fit.logits(task.graph, task.val.nodes[:4]).softmax(1)[:, 1].tolist()
    assert_matches_snapshot(name, VICTIMS[name].version, snapshot_values)


@pytest.mark.parametrize(
    ("name", "published_accuracy"), [("gcn", 0.959), ("appnp", 0.957), ("sgc", 0.953)]
)
def test_dblp_accuracy_is_close_to_the_published_value(name, published_accuracy, monkeypatch):
    monkeypatch.setenv("RAY_FAIR_DATA", str(require_real_data("dblp")))
    metrics = make_node_runner(load_dataset("dblp"), name="dblp").run({"model": name}).metrics
    assert metrics["test_accuracy"] == pytest.approx(published_accuracy, abs=0.02)
