from dataclasses import replace

import numpy as np
import pytest

from ray_fair.data.dataset import TEST
from ray_fair.metrics.node import evaluate_logits
from ray_fair.nn.backend import Backend
from ray_fair.node.graph import Edit
from ray_fair.node.task import NodeSplit, Task, split_nodes
from ray_fair.node.training import NodeRun, train_models
from ray_fair.pipelines import node_plan, node_run
from ray_fair.spaces.packs import form_packs
from tests.node.factories import FAIRVGNN_VALUES, make_dataset, make_node_runner, make_quick_values
from tests.node.models.helpers import train_runs


@pytest.mark.parametrize(
    ("setting", "train_index", "test_index"),
    [("poisoning", 1, 1), ("evasion", 0, 1), ("true_poisoning", 1, 0)],
)
def test_setting_selects_the_training_and_test_graphs(setting, train_index, test_index):
    runner = make_node_runner()
    run = runner.plan(make_quick_values(attack="nifa", setting=setting) | {"attack.nodes": 40})
    task = Task.from_dataset(runner.dataset, 1, Backend())
    graphs = (
        task.graph,
        task.graph.apply_edit(Edit.from_output(runner.get_output(run.parents["attack"]))),
    )
    (fit,) = train_runs(
        "gcn",
        [NodeRun(replace(task, graph=graphs[train_index]), run.settings["params"], 1)],
    )
    test_split = NodeSplit.from_dataset(
        runner.dataset, split_nodes(runner.dataset, 1)[TEST], task.backend
    )

    (output,) = runner.train([run])
    assert output.curves == fit.curves
    for split_name, split, graph_index in (
        ("val", task.val, train_index),
        ("test", test_split, test_index),
    ):
        expected, _ = evaluate_logits(
            fit.logits(graphs[graph_index], split.nodes), split.truth, "strict"
        )
        assert {name: output.metrics[f"{split_name}_{name}"] for name in expected} == expected
    spreads = [
        float(fit.hidden(graph, test_split.nodes).std(0, correction=0).mean()) for graph in graphs
    ]
    assert (
        output.metrics["test_spread_across_nodes"] == spreads[test_index] != spreads[1 - test_index]
    )


def test_grid_trains_each_victim_once_per_graph(monkeypatch):
    runner, batches = make_node_runner(), []

    def record_batch(models, runs, *arguments, **keywords):
        batches.append(runs)
        return train_models(models, runs, *arguments, **keywords)

    monkeypatch.setattr(node_run, "train_models", record_batch)
    points = [
        node_plan.canonicalize_point(
            {
                **make_quick_values(attack=attack),
                **FAIRVGNN_VALUES,
                "setting": setting,
                "model.eps": eps,
            }
        )
        for attack in ("none", "nifa", "nifa_u")
        for setting in node_plan.SETTINGS
        for eps in np.linspace(0.1, 1, 4).tolist()
    ]
    packs = form_packs([runner.plan({**point, "model.epochs": 1}) for point in points], 4)
    assert [len(pack) for pack in packs] == [3 * 4, 2 * 4, 2 * 4]
    assert all(output.error is None for pack in packs for output in runner.train(pack))
    assert [(len(runs), len({run.task for run in runs})) for runs in batches] == [(4, 1)] * 3


def test_setting_is_canonicalized_without_an_attack():
    clean = {**node_plan.DEFAULT_CHOICES, "defense": "masking"}
    assert node_plan.canonicalize_point({**clean, "setting": "evasion"}) == clean
    attacked = {**clean, "attack": "nifa", "setting": "evasion"}
    assert node_plan.canonicalize_point(attacked) == attacked


@pytest.mark.parametrize(
    ("setting", "equivalent_attack"), [("evasion", "none"), ("true_poisoning", "fate")]
)
def test_evaluation_uses_the_training_feature_scale(setting, equivalent_attack):
    """Under paper, FATE rescales the features. An MLP is unaffected by its edge flips."""
    runner = make_node_runner(make_dataset())
    actual, expected = (
        runner.run(make_quick_values(model="mlp", protocol="paper", **choices)).metrics
        for choices in ({"attack": "fate", "setting": setting}, {"attack": equivalent_attack})
    )
    assert actual["test_spread_across_nodes"] == expected["test_spread_across_nodes"]
