"""A user's attacks and defenses."""

import numpy as np
import pytest

from ray_fair.core.errors import RunError
from ray_fair.data.dataset import TEST, VAL
from ray_fair.node.defenses.catalog import DEFENSES
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.settings import SETTINGS
from tests.node.factories import (
    GCN_VALUES,
    NIFA_VALUES,
    make_dataset,
    make_quick_values,
    randomize_labels,
)
from tests.plugins.runner import ATTACK, DEFENSE, PluginRunner, get_scores


def compute_stage_output(runner, key, values):
    return runner.get_output(runner.plan(GCN_VALUES | values).parents[key])


def write_method_returning(write_module, key, result):
    return {key: write_module(f"def create_edit(task):\n    return {result}\n", "create_edit")}


def test_example_attack_removes_half_of_inter_group_edges():
    runner = PluginRunner()
    endpoint_groups = runner.dataset.sensitive[runner.dataset.edges]
    inter_group_count = (np.sort(endpoint_groups) == (0, 1)).all(1).sum()
    removed = compute_stage_output(runner, "attack", ATTACK).arrays["removed"]
    assert (
        len(removed)
        == inter_group_count // 2
        == runner.run(GCN_VALUES | ATTACK).metrics["attack_edges_removed"]
    )
    assert (np.sort(runner.dataset.sensitive[removed]) == (0, 1)).all()


@pytest.mark.parametrize("setting", SETTINGS)
def test_defense_receives_injected_nodes_in_every_setting(setting):
    runner, attacked = PluginRunner(), GCN_VALUES | NIFA_VALUES | {"setting": setting}
    defended = runner.run(attacked | DEFENSE | {"defense.fraction": 0.5})
    edges = len(runner.dataset.edges) + 5 * 4 * SETTINGS[setting].attacks_training
    assert defended.metrics["defense_edges_removed"] == edges // 2
    assert get_scores(defended) != get_scores(runner.run(attacked))


@pytest.mark.parametrize("key", ["attack", "defense"])
def test_task_has_validation_labels_only_under_paper_and_no_test_labels(write_module, key):
    labels = "np.r_[task.train.truth.labels.numpy(), task.val.truth.labels.numpy()]"
    edit = f"Edit(features=np.outer({labels}, np.ones(12)))"
    label_reader = write_method_returning(
        write_module, key, edit if key == "attack" else f"Protection(edit={edit})"
    )

    def depends_on_labels(part, protocol):
        values = {**label_reader, "protocol": protocol, "split_seed": 1}
        runners = (
            PluginRunner(make_dataset()),
            PluginRunner(randomize_labels(make_dataset(), [part])),
        )
        return not np.array_equal(
            *(compute_stage_output(b, key, values).arrays["features"] for b in runners)
        )

    assert not depends_on_labels(VAL, "strict")
    assert not depends_on_labels(TEST, "strict")
    assert not depends_on_labels(TEST, "paper")
    assert depends_on_labels(VAL, "paper")


def test_injected_nodes_without_group_work_with_every_model_and_defense(write_module):
    edit = "Edit(features=np.ones((2, 12)), added=[[160, 0], [161, 1], [160, 161]])"
    runner, attack = PluginRunner(), write_method_returning(write_module, "attack", edit)
    for key, catalog in (("model", VICTIMS), ("defense", DEFENSES)):
        for name in catalog:
            values = make_quick_values(**{"model": "gcn", key: name})
            if name == "appnp":
                del values["model.hidden"]  # Its only layer has no hidden width.
            outcome = runner.run(values | attack)
            assert (outcome.error, outcome.metrics["attack_nodes_added"]) == (None, 2), name


@pytest.mark.parametrize("setting", SETTINGS)
def test_defense_node_indices_are_independent_of_injected_nodes(write_module, setting):
    edit = "Edit(features=np.ones((1, 12)), added=[[0, len(task.graph)]])"
    values = (
        NIFA_VALUES
        | {"setting": setting}
        | write_method_returning(write_module, "defense", f"Protection(edit={edit})")
    )
    runner = PluginRunner()
    assert compute_stage_output(runner, "defense", values).arrays["added"].tolist() == [[0, 160]]
    assert runner.run(GCN_VALUES | values).metrics["defense_nodes_added"] == 1


def test_duplicate_and_ineffective_pairs_are_removed(write_module):
    edit = "Edit(added=[[159, 0], [0, 159], [3, 3], task.graph.edges[0]], removed=[[1, 159]])"
    arrays = compute_stage_output(
        PluginRunner(), "attack", write_method_returning(write_module, "attack", edit)
    ).arrays
    assert (arrays["added"].tolist(), arrays["removed"].tolist()) == ([[0, 159]], [])


def test_task_mutation_does_not_affect_other_runs(write_module):
    runner = PluginRunner()
    clean = get_scores(runner.run(GCN_VALUES))
    mutating_attack = write_method_returning(
        write_module, "attack", "task.graph.features.fill(0) or Edit()"
    )
    assert get_scores(runner.run(GCN_VALUES | mutating_attack)) == clean


@pytest.mark.parametrize(
    ("key", "result", "message"),
    [
        ("attack", "None", "returned NoneType. It must return Edit"),
        ("attack", "Edit(added=[[0, 160]])", "added must be pairs × 2 nodes from 0 to 159"),
        ("attack", "Edit(added=[[0, 1, 2], [3, 4, 5]])", r"It has shape \(2, 3\)"),
        ("attack", "Edit(removed=[[0.5, 1]])", "removed must contain integers"),
        ("attack", "Edit(features=np.ones((2, 3)))", "12 finite numbers for each new node"),
        ("attack", "Edit(features=np.ones((2, 12)), serves=[0])", "a group for each row"),
        ("attack", "Edit(ranges=np.ones((2, 3)))", "ranges must contain 2 × 12"),
        ("defense", "Edit()", "It must return Protection"),
        ("defense", "Protection(masked=task.val.nodes)", "some of task.train.nodes"),
        ("defense", "Protection(masked=task.train.nodes)", "leave at least one"),
    ],
)
def test_rejects_invalid_return_value(write_module, key, result, message):
    with pytest.raises(RunError, match=message):
        compute_stage_output(PluginRunner(), key, write_method_returning(write_module, key, result))
