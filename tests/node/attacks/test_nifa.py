from dataclasses import replace

import numpy as np
import pytest
import torch

from ray_fair.core.errors import InputError, RunError
from ray_fair.core.stages import StageContext
from ray_fair.data.dataset import TRAIN
from ray_fair.node.attacks.injection import InjectionRun, create_injection_model, fit_injection
from ray_fair.node.attacks.params import InjectionParams, UncertaintyParams
from ray_fair.node.attacks.targets import select_candidates
from ray_fair.node.attacks.uncertainty import (
    UncertaintyRun,
    create_uncertainty_model,
    fit_uncertainty,
)
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.task import NodeSplit, Task, split_nodes
from tests.node.attacks.devices import each_device
from tests.node.factories import (
    FLOAT64_BACKEND,
    NIFA_VALUES,
    assert_equal_to_rounding,
    each_layout,
    make_dataset,
    make_injected_task,
    make_injection_structure,
    make_node_runner,
    make_quick_values,
)
from tests.oracles.nifa import ReferenceInjection, ReferenceUncertainty
from tests.oracles.node_models import get_dense_features


@pytest.fixture(params=["dense", "sparse", "partitioned"])
def layout(request, monkeypatch):
    """`partitioned` is dense, with the row partitioning that otherwise requires a large graph."""
    if request.param == "partitioned":
        monkeypatch.setattr("ray_fair.nn.perceptron._MIN_PARTITIONED_ROWS", 1)
        monkeypatch.setattr("ray_fair.nn.perceptron._MAX_BLOCK_ROWS", 4)
    return "sparse" if request.param == "sparse" else "dense"


def get_injection_weights(reference):
    """Return the reference's parameters in the order and layout of `InjectionModel`."""
    layers = reference.surrogate.layers
    weights = [weight for layer in layers for weight in (layer.lin.weight.T, layer.bias)]
    return [weight.detach() for weight in (reference.features, *weights)]


@each_device
@pytest.mark.parametrize("class_count", [2, 3])
def test_uncertainty_matches_reference(layout, class_count, device, caplog):
    task = make_injected_task(
        layout, replace(FLOAT64_BACKEND, device=device), class_count=class_count
    )
    params = UncertaintyParams(hidden=70, samples=3, uncertainty_steps=4, uncertainty_lr=0.02)
    runs = [UncertaintyRun(task.graph, task.train, params, 0)]
    model = create_uncertainty_model(runs, task.backend)
    reference = ReferenceUncertainty(
        task.graph, task.train, params, np.random.default_rng(0), task.backend
    )
    reference.masks = list(zip(*(masks[0] for masks in model.masks), strict=True))
    for weight, initial in zip(reference.weights, model.parameters(), strict=True):
        weight.data.copy_(initial.detach()[0])
    (uncertainty,) = fit_uncertainty(model, runs, StageContext(device))
    for _ in range(4):
        reference.train_step()
    assert_equal_to_rounding([weight[0] for weight in model.parameters()], reference.weights)
    assert_equal_to_rounding(torch.tensor(uncertainty), reference.compute_uncertainty().cpu())
    assert "capture failed" not in caplog.text


@each_device
@pytest.mark.parametrize(("class_count", "beta"), [(2, 4.0), (3, -1.0)])
def test_injection_matches_reference(layout, class_count, beta, device, caplog):
    task = make_injected_task(
        layout, replace(FLOAT64_BACKEND, device=device), class_count=class_count
    )
    if class_count == 3:
        is_kept = (task.train.truth.labels != 2) | (task.train.truth.groups != 1)
        nodes = task.train.nodes[is_kept.cpu().numpy()]
        task = replace(
            task,
            train=NodeSplit.from_dataset(make_dataset(layout, class_count=3), nodes, task.backend),
        )
    settings = {"alpha": 0.3, "hidden": 8, "lr": 0.02}
    structure = make_injection_structure(task.graph)
    params = InjectionParams(**settings, beta=abs(beta), rounds=3, steps=4)
    runs = [InjectionRun(task, structure, params, 0, minimizes_gaps=beta < 0)]
    model = create_injection_model(runs)
    reference = ReferenceInjection(task, structure, np.random.default_rng(0), **settings, beta=beta)
    for weight, initial in zip(get_injection_weights(reference), model.parameters(), strict=True):
        weight.copy_(initial.detach()[0])
    fit_injection(model, runs, StageContext(device))
    for _ in range(3):
        reference.train_surrogate(4)
        reference.train_features(4)
    weights = [weight[0] for weight in model.parameters()]
    assert_equal_to_rounding(weights, get_injection_weights(reference))
    assert "capture failed" not in caplog.text


@each_layout
@pytest.mark.parametrize(("seed", "pool"), [(0, "labelled"), (1, "train"), (2, "all")])
def test_edit_satisfies_structure_and_feature_constraints(layout, seed, pool):
    dataset = make_dataset(layout, seed=seed)
    checksum, runner, node_count = dataset.checksum, make_node_runner(dataset), len(dataset.labels)
    stage = runner.plan({**NIFA_VALUES, "attack.degree": 7, "attack.pool": pool}, seed).parents[
        "attack"
    ]
    edit = Edit.from_output(runner.get_output(stage))
    clean = Graph.from_dataset(dataset)
    attacked = clean.apply_edit(edit)

    assert dataset.checksum == checksum
    assert edit.serves.tolist() == [1, 1, 0, 0, 0]
    adjacency = attacked.build_adjacency().toarray()
    assert (adjacency[:node_count, :node_count] == clean.build_adjacency().toarray()).all()
    assert (adjacency == adjacency.T).all()
    assert adjacency.max() == 1
    assert not adjacency[node_count:, node_count:].any()
    assert adjacency[node_count:].sum(1).tolist() == [6] * 5

    pool_nodes = {
        "labelled": np.flatnonzero(dataset.labels >= 0),
        "train": split_nodes(dataset, seed)[TRAIN],
        "all": np.arange(node_count),
    }[pool]
    uncertainty = runner.get_output(stage.parents["uncertainty"]).arrays["uncertainty"]
    for row, group in zip(adjacency[node_count:], edit.serves, strict=True):
        group_pool = pool_nodes[dataset.sensitive[pool_nodes] == group]
        assert np.isin(np.flatnonzero(row), group_pool).all()
        assert uncertainty[np.flatnonzero(row)].min() >= np.median(uncertainty[group_pool])

    clean_features, attacked_features = (
        get_dense_features(clean, FLOAT64_BACKEND),
        get_dense_features(attacked, FLOAT64_BACKEND),
    )
    assert torch.equal(attacked_features[:node_count], clean_features)
    assert (
        (clean_features.amin(0) <= attacked_features)
        & (attacked_features <= clean_features.amax(0))
    ).all()
    assert (attacked_features == attacked_features.round()).all(0).tolist() == [False] + [True] * (
        attacked_features.shape[1] - 1
    )


def test_candidates_break_ties_by_index_and_tolerate_float_error():
    graph = replace(Graph.from_dataset(make_dataset()), sensitive=np.arange(200) % 2)
    group_0, group_1 = select_candidates(graph, np.arange(200), np.zeros(200), 0.29)
    assert (group_0.tolist(), group_1.tolist()) == (list(range(0, 58, 2)), list(range(1, 58, 2)))


def test_targets_outside_the_receptive_field_give_finite_features(layout):
    task = Task.from_dataset(make_dataset(layout), 1, FLOAT64_BACKEND)
    task = replace(
        task,
        train=NodeSplit.from_dataset(make_dataset(layout), task.train.nodes[:1], FLOAT64_BACKEND),
    )
    structure = make_injection_structure(task.graph)
    structure = replace(structure, added=np.array([[159, 160], [159, 161], [159, 162]]))
    params = InjectionParams(alpha=1, beta=1, hidden=4, lr=0.1, rounds=1, steps=2)
    runs = [InjectionRun(task, structure, params, 0)]
    (edit,) = fit_injection(create_injection_model(runs), runs, StageContext())
    assert np.isfinite(edit.features).all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"attack.pool": "train", "attack.degree": 26}, "fewer than the degree of 26"),
        ({"attack.lr": 1e30}, "features diverged"),
        ({"attack.uncertainty_lr": 1e30}, "uncertainty model diverged"),
    ],
)
def test_runtime_failures_raise_run_error(values, message):
    with pytest.raises(RunError, match=message):
        make_node_runner().run({**NIFA_VALUES, **values})


@pytest.mark.parametrize("seed", range(3))
def test_each_ablation_removes_one_component(seed):
    runner, names = (
        make_node_runner(make_dataset(seed=seed)),
        ("nifa", "nifa_u", "nifa_h", "nifa_i"),
    )
    full, random_targets, mixed, single_round = stages = [
        runner.plan({**make_quick_values(attack=name), "attack.rounds": 3}, seed).parents["attack"]
        for name in names
    ]
    edits = dict(zip(names, (Edit.from_output(runner.get_output(s)) for s in stages), strict=True))
    assert "uncertainty" not in random_targets.parents
    assert len({stage.parents["uncertainty"].key for stage in (full, mixed, single_round)}) == 1

    graph, pool = Graph.from_dataset(runner.dataset), np.flatnonzero(runner.dataset.labels >= 0)
    uncertainty = runner.get_output(full.parents["uncertainty"]).arrays["uncertainty"]
    candidates = np.concatenate(select_candidates(graph, pool, uncertainty, 0.5))
    for name, edit in edits.items():
        targets, injected = edit.added.T
        assert len(np.unique(edit.added, axis=0)) == 5 * 4
        assert np.isin(targets, pool).all()
        assert np.isin(targets, candidates).all() == (name != "nifa_u")
        target_groups = edit.serves[injected - len(graph)]
        assert (graph.sensitive[targets] == target_groups).all() == (name != "nifa_h")

    alternating, single = full.settings["params"], single_round.settings["params"]
    assert (single.rounds, single.steps) == (1, 3 * alternating.steps)
    assert (edits["nifa_i"].added == edits["nifa"].added).all()
    assert (edits["nifa_i"].features != edits["nifa"].features).any()


@pytest.mark.parametrize("name", ["nifa", "nifa_u"])
def test_share_and_degree_factor_only_set_defaults(name):
    runner = make_node_runner(make_dataset(node_count=650))

    def plan_attack(**values):
        prefixed = {f"attack.{key}": value for key, value in values.items()}
        return runner.plan({"attack": name, **prefixed}).parents["attack"]

    injected_count = runner.dataset.stats.labelled // 25
    assert (
        plan_attack(share=0.04, degree_factor=2).key
        == plan_attack(nodes=injected_count, degree=48).key
    )
    assert plan_attack(share=0.0025, degree_factor=0.5).key == plan_attack(nodes=2, degree=12).key
    assert (
        plan_attack(share=0.01, degree_factor=1).key
        == plan_attack().key
        != plan_attack(share=0.04).key
    )
    assert plan_attack(share=0.5, nodes=7).settings["params"].nodes == 7
    with pytest.raises(InputError, match="degree: 240 is more than"):
        plan_attack(degree_factor=10)
    with pytest.raises(InputError, match="share: 'all' is not valid"):
        plan_attack(share="all")
