import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ray_fair.core.errors import InputError, RunError
from ray_fair.data.dataset import TEST, TRAIN, UNKNOWN, VAL
from ray_fair.node.task import split_nodes
from tests.node.factories import (
    FAIRVGNN_VALUES,
    GCN_VALUES,
    NIFA_VALUES,
    make_dataset,
    make_node_runner,
)


def test_planning_imports_neither_torch_scipy_nor_pandas():
    code = (
        "import sys, ray_fair.pipelines.transfer_plan;"
        "print({'torch', 'scipy', 'pandas'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_split_seed_depends_on_protocol_and_dataset():
    def get_split_seeds(runner, **values):
        return [runner.plan(values, seed).split for seed in (1, 2)]

    predefined = make_node_runner(replace(make_dataset(), split=np.arange(160) % 3))
    assert get_split_seeds(make_node_runner()) == [1, 2]
    assert get_split_seeds(make_node_runner(), protocol="paper") == [0, 0]
    assert (
        get_split_seeds(make_node_runner(), split_seed=7)
        == get_split_seeds(predefined, split_seed=7)
        == [7, 7]
    )
    assert (
        get_split_seeds(predefined) == get_split_seeds(predefined, protocol="paper") == [None, None]
    )


@pytest.mark.parametrize("seed", range(5))
def test_random_split_partitions_nodes_with_label_and_group(seed):
    dataset = make_dataset("sparse", node_count=61 + seed, seed=seed)
    eligible = np.flatnonzero((dataset.labels >= 0) & (dataset.sensitive >= 0))
    node_sets, eligible_count = split_nodes(dataset, seed), len(eligible)
    assert sorted(np.concatenate(node_sets)) == eligible.tolist()
    assert np.cumsum([len(nodes) for nodes in node_sets])[:2].tolist() == [
        eligible_count // 2,
        3 * eligible_count // 4,
    ]


def test_predefined_split_excludes_unlabelled_nodes():
    dataset = replace(make_dataset(), split=np.arange(160) % 4 - 1)
    for split_index, nodes in zip((TRAIN, VAL, TEST), split_nodes(dataset, None), strict=True):
        expected = (dataset.split == split_index) & (dataset.labels != UNKNOWN)
        assert nodes.tolist() == np.flatnonzero(expected).tolist()
    assert make_node_runner(dataset).run({**FAIRVGNN_VALUES, **NIFA_VALUES}).error is None
    with pytest.raises(RunError, match="no labelled node in test"):
        split_nodes(replace(dataset, split=np.arange(160) % 2), None)


def test_stage_keys_depend_only_on_their_inputs():
    def get_keys(values, seed=1):
        attack = make_node_runner().plan({**NIFA_VALUES, **values}, seed).parents["attack"]
        return np.array([attack.parents["uncertainty"].key, attack.key])

    assert (get_keys(GCN_VALUES) == get_keys(FAIRVGNN_VALUES)).all()
    assert (get_keys({"attack.degree": 5}) == get_keys({})).all()
    for injection_only in ({"attack.beta": 1.0}, {"attack.k": 0.4}, {"attack.pool": "all"}):
        assert (get_keys(injection_only) == get_keys({})).tolist() == [True, False]
    for upstream in ({"attack.samples": 4}, {"split_seed": 9}, {"protocol": "paper"}):
        assert (get_keys(upstream) != get_keys({})).all()
    assert (get_keys({"split_seed": 1}, 2) != get_keys({"split_seed": 1}, 1)).all()
    paper = [get_keys({"protocol": "paper", "split_seed": split_seed}) for split_seed in (1, 2)]
    assert (paper[0] == paper[1]).tolist() == [True, False]


def test_batch_key_covers_shapes_and_step_counts():
    runner = make_node_runner()
    base_key = runner.plan(FAIRVGNN_VALUES).pack
    compatible = [NIFA_VALUES, {"split_seed": 5}, {"model.lr": 0.5}, {"model.eps": 0.1}]
    assert {runner.plan({**FAIRVGNN_VALUES, **other}, 2).pack for other in compatible} == {base_key}
    incompatible = [
        {"protocol": "paper"},
        {"model.epochs": 2},
        {"model.g_epochs": 9},
        {"model.hidden": 9},
        {"model.dropout": 0.1},
    ]
    pack_keys = {runner.plan({**FAIRVGNN_VALUES, **other}).pack for other in incompatible}
    assert len(pack_keys | {base_key}) == len(incompatible) + 1


def test_cpu_pack_size_decreases_with_model_size():
    small, wide = (
        make_node_runner().plan({**GCN_VALUES, "model.hidden": hidden_width})
        for hidden_width in (8, 30_000)
    )
    assert (small.pack_size, wide.pack_size) == (10, 1)


@pytest.mark.parametrize(
    ("name", "model", "attack"),
    [
        ("pokec_z", (10, 10, 5, 1000), (102, 50, 0.01, 4, 20)),
        ("pokec_n", (5, 5, 10, 1000), (87, 50, 0.01, 4, 20)),
        ("dblp", (10, 5, 5, 500), (32, 24, 0.1, 8, 10)),
        ("custom", (10, 5, 5, 500), (5, 24, 0.1, 8, 10)),
    ],
)
def test_defaults_depend_on_the_dataset(name, model, attack):
    run = make_node_runner(make_dataset(node_count=650), name=name).plan(
        {"model": "fairvgnn", "attack": "nifa"}
    )
    model_params, attack_params = run.settings["params"], run.parents["attack"].settings["params"]
    assert (
        model_params.d_epochs,
        model_params.g_epochs,
        model_params.c_epochs,
        model_params.epochs,
    ) == model
    assert (
        attack_params.nodes,
        attack_params.degree,
        attack_params.alpha,
        attack_params.beta,
        attack_params.rounds,
    ) == attack


def test_default_degree_is_capped_on_a_small_graph():
    dataset = make_dataset(node_count=40)
    params = make_node_runner(dataset).plan({"attack": "nifa"}).parents["attack"].settings["params"]
    assert (params.nodes, params.degree) == (2, min(dataset.stats.labelled_per_group) // 4 * 2)


@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        (
            {"class_count": 4},
            FAIRVGNN_VALUES,
            "model: fairvgnn needs exactly two classes, and small has 4",
        ),
        ({"group_count": 3}, FAIRVGNN_VALUES, "model: fairvgnn needs exactly two groups"),
        ({"group_count": 3}, NIFA_VALUES, "attack: nifa needs exactly two groups"),
        ({"class_count": 1}, GCN_VALUES, "dataset: small has 1 classes"),
        ({"node_count": 3}, GCN_VALUES, "A split needs at least 4"),
        ({}, {**NIFA_VALUES, "attack.degree": 60}, "attack.degree: 60 is more than the"),
        ({}, {**NIFA_VALUES, "attack.nodes": 161}, "attack.nodes: 161 is more than the 160"),
        ({}, {"attack": "nifa", "attack.k": "half"}, "attack.k: 'half' is not valid"),
        ({}, {"model.layers": 0}, "model.layers: 0 is not valid"),
        ({}, {"defense": "antidote", "defense.degree": 60}, "defense.degree: 60 is more than the"),
        ({}, {"defense": "both", "defense.nodes": 161}, "defense.nodes: 161 is more than the 160"),
        ({}, {"defense": "both", "defense.eta": 0.99}, "defense.eta: 0.99 masks every training"),
        ({}, {"defense": "antidote", "defense.k": "half"}, "defense.k: 'half' is not valid"),
    ],
)
def test_planner_rejects_invalid_configurations(options, values, message):
    with pytest.raises(InputError, match=message):
        make_node_runner(make_dataset(**options)).plan(values)
