from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from ray_fair.core.errors import InputError, RunError
from ray_fair.data.dataset import TEST
from ray_fair.nn.dropout import Dropout
from ray_fair.node.graph import Edit, Graph
from tests.harness import needs_cuda
from tests.node.attacks.replay import record_draws
from tests.node.factories import each_layout, make_dataset, make_node_runner
from tests.training_checks import assert_capturable, disable_capture

each_attack = pytest.mark.parametrize("attack", ["fagnn", "fate", "gfair"])


def compute_attack(runner, attack, seed=1, **params):
    params = {"budget": 15, "steps": 6, "lr": 0.05, **params}
    values = {"attack": attack} | {f"attack.{name}": value for name, value in params.items()}
    return runner.get_output(runner.plan(values, seed).parents["attack"])


@each_attack
@each_layout
@pytest.mark.parametrize("seed", range(2))
def test_edit_is_consistent_with_the_graph_and_the_budget(attack, layout, seed):
    dataset = make_dataset(layout, seed=seed)
    output, clean = (
        compute_attack(make_node_runner(dataset), attack, seed),
        Graph.from_dataset(dataset),
    )
    edit = Edit.from_output(output)
    attacked = clean.apply_edit(edit)
    change = (attacked.build_adjacency() - clean.build_adjacency()).toarray()

    assert attacked.features is clean.features
    assert attacked.build_adjacency().max() == 1
    assert not change.diagonal().any()
    for sign, pairs in ((1, edit.added), (-1, edit.removed)):
        assert np.argwhere(np.triu(change) == sign).tolist() == sorted(pairs.tolist())
    added_count, removed_count = len(edit.added), len(edit.removed)
    assert output.metrics == {
        "nodes_added": 0,
        "edges_added": added_count,
        "edges_removed": removed_count,
    }
    min_flip_count = 1 if attack == "gfair" else 15
    assert min_flip_count <= added_count + removed_count <= 15


@pytest.mark.parametrize(("attack", "params"), [("fate", {}), ("gfair", {"tolerance": 1e9})])
def test_budget_can_cover_every_pair_of_an_empty_graph(attack, params):
    dataset = replace(make_dataset(node_count=8), edges=np.empty((0, 2), np.int64))
    dataset = replace(dataset, sensitive=np.arange(8) % 2, split=np.arange(8) % 3)
    edit = Edit.from_output(compute_attack(make_node_runner(dataset), attack, budget=28, **params))
    assert len(np.unique(edit.added, axis=0)) == len(edit.added) >= (28 if attack == "fate" else 1)


@each_attack
@pytest.mark.parametrize(
    ("name", "budget"), [("pokec_z", 5100), ("pokec_n", 4350), ("dblp", 768), ("custom", 5 * 24)]
)
def test_default_budget_equals_nifa_edge_count(attack, name, budget):
    stage = (
        make_node_runner(make_dataset(node_count=650), name=name)
        .plan({"attack": attack})
        .parents["attack"]
    )
    assert stage.settings["params"].budget == budget


@each_attack
@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        ({"class_count": 3}, {}, "needs exactly two classes"),
        ({"group_count": 3}, {}, "needs exactly two groups"),
        ({}, {"attack.budget": 160 * 159 // 2 + 1}, "attack.budget: 12721 is more than the"),
        ({}, {"attack.budget": 0}, "attack.budget: 0 is not valid"),
    ],
)
def test_planner_rejects_invalid_configurations(attack, options, values, message):
    with pytest.raises(InputError, match=message):
        make_node_runner(make_dataset(**options)).plan({"attack": attack, **values})


def test_planner_rejects_full_search_on_a_large_graph():
    with pytest.raises(InputError, match="full takes at most 5000 nodes"):
        make_node_runner(make_dataset(node_count=5001)).plan(
            {"attack": "gfair", "attack.search": "full"}
        )


@each_attack
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_surrogate_divergence_raises_run_error(attack):
    with pytest.raises(RunError, match="surrogate diverged"):
        compute_attack(make_node_runner(), attack, lr=1e38)


def test_gfair_requires_both_groups_in_the_test_set():
    dataset = make_dataset()
    split = np.where(dataset.sensitive == 0, np.arange(160) % 3, np.arange(160) % TEST)
    with pytest.raises(RunError, match="No test node is in group 1"):
        compute_attack(make_node_runner(replace(dataset, split=split)), "gfair")


@pytest.mark.parametrize("attack", ["fagnn", "fate"])
@each_layout
def test_surrogates_are_capturable(attack, layout):
    assert_capturable(lambda: compute_attack(make_node_runner(make_dataset(layout)), attack))


@each_attack
@needs_cuda
def test_cuda_flips_overlap_cpu_flips(attack):
    """The devices' generators differ, so the CUDA run replays the CPU run's dropout masks."""
    with record_draws() as draws:
        cpu = compute_attack(make_node_runner(), attack)

    def replay_mask(dropout, *_):
        return draws.masks.popleft()[None].to(dropout.generators.backend.device)

    with disable_capture(), mock.patch.object(Dropout, "draw_mask", replay_mask):
        cuda = compute_attack(make_node_runner(device="cuda"), attack)
    cpu, cuda = (set(map(tuple, output.arrays["added"])) for output in (cpu, cuda))
    assert len(cpu & cuda) >= 0.8 * len(cpu)


@pytest.mark.parametrize("attack", ["fagnn", "fate"])
@needs_cuda
def test_captured_flips_overlap_eager_flips(attack, caplog):
    captured = compute_attack(make_node_runner(device="cuda"), attack)
    assert "capture failed" not in caplog.text
    with disable_capture():
        eager = compute_attack(make_node_runner(device="cuda"), attack)
    captured, eager = (set(map(tuple, output.arrays["added"])) for output in (captured, eager))
    assert len(captured & eager) >= 0.8 * len(eager)
