"""Invariants that every registered victim model, attack and defense must satisfy."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch

from ray_fair.core.errors import InputError
from ray_fair.core.stages import list_ancestors
from ray_fair.data.dataset import TEST, TRAIN, VAL
from ray_fair.node.defenses.protection import Protection
from ray_fair.node.graph import Edit
from ray_fair.node.task import split_nodes
from ray_fair.pipelines.node_plan import CATALOGS
from tests.node.factories import (
    each_layout,
    make_dataset,
    make_node_runner,
    make_quick_values,
    randomize_labels,
)

LABEL_DEPENDENT_PREFIXES = tuple(
    f"test_{name}"
    for name in ("accuracy", "balanced_accuracy", "auc", "f1", "delta_eo", "signed_eo")
)
STEP_COUNTS = {
    "attack.budget": 6,
    "attack.rounds": 1,
    "attack.uncertainty_steps": 2,
    "defense.rounds": 1,
    "defense.steps": 2,
    "defense.uncertainty_steps": 2,
}


def list_methods(key):
    return [name for name in CATALOGS[key] if name != "none"]


def parametrize_methods(key):
    return pytest.mark.parametrize(key, list_methods(key))


ATTACKS_AND_DEFENSES = [(key, name) for key in ("attack", "defense") for name in list_methods(key)]
each_attack_and_defense = pytest.mark.parametrize(("key", "name"), ATTACKS_AND_DEFENSES)


def make_values(**choices):
    """Return a configuration of `choices` with very short attacks and defenses."""
    values = make_quick_values(**choices)
    return values | {key: step_count for key, step_count in STEP_COUNTS.items() if key in values}


@cache
def get_runner(layout="dense", *randomized_splits):
    """Return a runner whose stage outputs are reused by all tests of this module."""
    return make_node_runner(
        randomize_labels(make_dataset(layout), randomized_splits)
        if randomized_splits
        else make_dataset(layout)
    )


def plan_stage(runner, key, name, seed=1, **overrides):
    """Plan the attack or defense `name`. A defense is planned against NIFA."""
    return runner.plan(make_values(**{"attack": "nifa", key: name, **overrides}), seed).parents[key]


def compute_arrays(runner, key, name, seed=1, **overrides):
    return dict(runner.get_output(plan_stage(runner, key, name, seed, **overrides)).arrays)


def reseed_global_generators():
    torch.manual_seed(99)
    np.random.seed(99)


@parametrize_methods("model")
def test_victim_is_deterministic_for_a_seed(model):
    values, runner = make_values(model=model, attack="nifa"), get_runner()
    first = runner.run(values, 1)
    reseed_global_generators()
    other = runner.run({**values, "split_seed": 1}, 2)
    assert first.error is None
    assert other.curves != first.curves
    np.testing.assert_equal(vars(runner.run(values, 1)), vars(first))


@each_attack_and_defense
def test_edit_is_deterministic_for_a_seed(key, name):
    first = compute_arrays(get_runner(), key, name)
    reseed_global_generators()
    np.testing.assert_equal(compute_arrays(make_node_runner(), key, name), first)


@parametrize_methods("model")
@each_layout
def test_only_label_dependent_test_metrics_read_test_labels(model, layout):
    values = make_values(model=model, attack="nifa", defense="both")
    original, randomized = (
        runner.run(values) for runner in (get_runner(layout), get_runner(layout, TEST))
    )
    names = [name for name in original.metrics if not name.startswith(LABEL_DEPENDENT_PREFIXES)]
    assert original.metrics["test_auc"] != randomized.metrics["test_auc"]
    np.testing.assert_equal(
        *({name: output.metrics[name] for name in names} for output in (original, randomized))
    )
    np.testing.assert_equal(
        (original.curves, original.collapsed), (randomized.curves, randomized.collapsed)
    )
    assert not any(name.startswith("test") for name in original.curves)


@parametrize_methods("model")
def test_validation_labels_do_not_affect_weight_updates(model):
    values = make_quick_values(model=model, attack="nifa")
    original, randomized = (
        runner.run(values) for runner in (get_runner(), get_runner("dense", VAL, TEST))
    )
    assert original.curves["val_accuracy"] != randomized.curves["val_accuracy"]
    for curve_name in {"train_loss", "val_delta_sp"} & set(original.curves):
        assert original.curves[curve_name] == randomized.curves[curve_name]
    assert len(set(original.curves["val_delta_sp"])) > 1


@each_attack_and_defense
@each_layout
def test_held_out_labels_do_not_affect_edits_under_strict(key, name, layout):
    runners = get_runner(layout), get_runner(layout, VAL, TEST)
    np.testing.assert_equal(*(compute_arrays(runner, key, name) for runner in runners))


@pytest.mark.parametrize(("key", "name"), [("attack", "nifa"), ("defense", "antidote")])
def test_held_out_labels_affect_uncertainty_under_paper(key, name):
    def compute_uncertainty(runner):
        stage = plan_stage(runner, key, name, protocol="paper", split_seed=1)
        return runner.get_output(stage.parents["uncertainty"]).arrays["uncertainty"]

    assert not np.allclose(
        compute_uncertainty(get_runner()), compute_uncertainty(get_runner("dense", VAL, TEST))
    )


@each_attack_and_defense
@each_layout
def test_edit_is_valid_and_within_budget(key, name, layout):
    runner, values = get_runner(layout), make_values(**{key: name})
    output, node_count = (
        runner.get_output(plan_stage(runner, key, name)),
        len(runner.dataset.labels),
    )
    protection = Protection.from_output(output) if key == "defense" else None
    edit = protection.edit if protection else Edit.from_output(output)
    added, removed, edges = (
        {*map(tuple, pairs.tolist())} for pairs in (edit.added, edit.removed, runner.dataset.edges)
    )
    assert (len(added), len(removed)) == (len(edit.added), len(edit.removed))
    assert all(0 <= u < v < node_count + len(edit.serves) for u, v in added)
    assert removed <= edges
    assert not added & edges
    assert not len(edit.ranges)

    injected_count = values.get(f"{key}.nodes", 0)
    budget = values.get(f"{key}.budget", injected_count * values.get(f"{key}.degree", 0))
    assert len(edit.serves) == len(edit.features) == injected_count
    assert min(budget, 1) <= len(added) + len(removed) <= budget
    if protection:
        train = split_nodes(runner.dataset, 1)[TRAIN]
        eta = getattr(CATALOGS[key][name].params(), "eta", 0)
        assert np.isin(protection.masked, train).all()
        assert len(train) - len(protection.masked) == int((1 - eta) * len(train))


@pytest.mark.parametrize(
    ("key", "name"),
    [*(("model", model_name) for model_name in list_methods("model")), *ATTACKS_AND_DEFENSES],
)
@each_layout
def test_inputs_are_not_mutated(key, name, layout):
    runner = make_node_runner(make_dataset(layout))
    values = make_values(**{"attack": "nifa" if key == "defense" else "none", key: name})
    training = runner.plan(values | {"model.epochs": 3})
    before = {
        stage.key: deepcopy(dict(runner.get_output(stage).arrays))
        for stage in list_ancestors([training])
    }
    assert runner.train([training])[0].error is None
    np.testing.assert_equal({key: dict(runner.outputs[key].arrays) for key in before}, before)


@parametrize_methods("model")
def test_settings_with_equal_training_graphs_share_one_model(model):
    runner = get_runner()
    values = make_values(model=model, attack="nifa") | {"model.epochs": 3}
    runs = {name: runner.plan(values | {"setting": name}) for name in list_methods("setting")}
    runs["clean"] = runner.plan(make_values(model=model) | {"model.epochs": 3})
    for pair in (("evasion", "clean"), ("true_poisoning", "poisoning")):
        pack = [runs[name] for name in pair]
        assert pack[0].pack == pack[1].pack
        outputs = runner.train(pack)
        assert outputs[0].error is None
        assert outputs[0].curves == outputs[1].curves
        np.testing.assert_equal(
            list(map(vars, outputs)), [vars(*runner.train([run])) for run in pack]
        )


@pytest.mark.parametrize("attack", CATALOGS["attack"])
@parametrize_methods("defense")
@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_defense_runs_with_every_attack_and_setting(attack, defense, protocol):
    values = make_values(attack=attack, defense=defense, protocol=protocol) | {"model.epochs": 1}
    runner = get_runner()
    pack = [runner.plan(values | {"setting": setting}) for setting in list_methods("setting")]
    for output in runner.train(pack):
        assert output.error is None
        assert output.metrics["defense_nodes_added"] + output.metrics["defense_nodes_masked"] > 0


@pytest.mark.parametrize(
    ("key", "name"),
    [*(("model", model_name) for model_name in list_methods("model")), *ATTACKS_AND_DEFENSES],
)
@pytest.mark.parametrize(
    ("unit", "options"), [("classes", {"class_count": 3}), ("groups", {"group_count": 3})]
)
def test_three_classes_or_groups_run_or_are_rejected(key, name, unit, options):
    runner, values = (
        make_node_runner(make_dataset(**options)),
        make_values(**{key: name}) | {"model.epochs": 2},
    )
    if getattr(CATALOGS[key][name], f"needs_two_{unit}"):
        with pytest.raises(InputError, match=f"{key}: {name} needs exactly two {unit}.* has 3"):
            runner.plan(values)
    else:
        assert runner.run(values).error is None


@parametrize_methods("attack")
def test_planner_rejects_budget_larger_than_the_graph(attack):
    values = make_values(attack=attack)
    key = "attack.budget" if "attack.budget" in values else "attack.nodes"
    with pytest.raises(InputError, match=f"{key}: 20000 is more than"):
        make_node_runner().plan({**values, key: 20_000})
