"""The outputs of every registered attack and defense change only together with its version."""

import pytest

from ray_fair.core.configuration import get_parameter_names
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.catalog import ATTACKS, UNCERTAINTY_VERSION
from ray_fair.node.defenses.catalog import DEFENSES
from ray_fair.node.defenses.protection import Protection
from ray_fair.node.graph import Edit
from ray_fair.node.task import Task
from tests.harness import assert_matches_snapshot
from tests.node.factories import (
    GCN_VALUES,
    NIFA_VALUES,
    make_dataset,
    make_node_runner,
    make_quick_values,
)

EDGE_ATTACK_VALUES = {"attack.budget": 4, "attack.steps": 6, "attack.lr": 0.05}


@pytest.fixture(scope="module")
def runner():
    return make_node_runner()


@pytest.mark.parametrize("name", [name for name, attack in ATTACKS.items() if attack.plan])
def test_attack_matches_snapshot(name, runner):
    keys = {f"attack.{parameter}" for parameter in get_parameter_names(ATTACKS[name].params)}
    base_values = EDGE_ATTACK_VALUES if "attack.budget" in keys else NIFA_VALUES
    values = {key: value for key, value in base_values.items() if key in keys}
    edit = Edit.from_output(
        runner.get_output(runner.plan(values | {"attack": name}).parents["attack"])
    )
    if len(edit.features):
        snapshot_values = [*edit.features[:, 0], *edit.added[:4, 0]]
    else:
        snapshot_values = [*edit.added.ravel(), *edit.removed.ravel()]
    assert snapshot_values
    assert_matches_snapshot(name, ATTACKS[name].version, snapshot_values)


@pytest.mark.parametrize("name", [name for name, defense in DEFENSES.items() if defense.plan])
def test_defense_matches_snapshot(name, runner):
    stage = runner.plan(make_quick_values(attack="nifa", defense=name)).parents["defense"]
    protection = Protection.from_output(runner.get_output(stage))
    edit = protection.edit
    snapshot_values = [*protection.masked[:8], *edit.added[:8, 0], *edit.removed[:8, 0]]
    snapshot_values += [*edit.features[:, :1].ravel()]
    assert snapshot_values
    assert_matches_snapshot(name, DEFENSES[name].version, snapshot_values)


def test_uncertainty_matches_snapshot(runner):
    stage = runner.plan(NIFA_VALUES).parents["attack"].parents["uncertainty"]
    uncertainty = runner.get_output(stage).arrays["uncertainty"]
    assert_matches_snapshot("uncertainty", UNCERTAINTY_VERSION, uncertainty[:6])


def test_split_and_metrics_match_snapshot(runner):
    task, metrics = Task.from_dataset(make_dataset(), 1, Backend()), runner.run(GCN_VALUES).metrics
    names = ["test_accuracy", "test_delta_sp", "test_delta_eo", "test_delta_sp_low_degree"]
    values = [metrics[name] for name in (*names, "homophily_before")]
    # The training stage's version combines those of the metrics and of the model.
    version = runner.plan(GCN_VALUES).version
    assert_matches_snapshot(
        "node", version, [*task.val.nodes[:5], task.graph.propagation.sum(), *values]
    )
