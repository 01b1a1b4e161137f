"""The uncertainty and injection stages train a pack as one tensor program."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ray_fair.core.errors import RunError
from ray_fair.node.attacks import nifa, uncertainty
from ray_fair.node.defenses import antidote
from tests.node.attacks.devices import each_device
from tests.node.factories import (
    FLOAT64_BACKEND,
    each_layout,
    make_dataset,
    make_node_runner,
    make_quick_values,
)
from tests.training_checks import (
    CheckpointingContext,
    SimulatedCrash,
    assert_batched,
    assert_capturable,
    set_checkpoint_interval,
)

each_stage = pytest.mark.parametrize("name", ["uncertainty", "nifa", "antidote"])
STEP_COUNTS = {
    "attack.budget": 4,
    "attack.uncertainty_steps": 1,
    "attack.rounds": 3,
    "attack.steps": 2,
    "defense.uncertainty_steps": 5,
    "defense.rounds": 3,
    "defense.steps": 2,
}
LEARNING_RATE_KEYS = {
    "uncertainty": "defense.uncertainty_lr",
    "nifa": "attack.lr",
    "antidote": "defense.lr",
}


@pytest.fixture(autouse=True)
def _use_float64(monkeypatch):
    for module in (uncertainty, nifa, antidote):
        monkeypatch.setattr(
            module, "Backend", lambda device: replace(FLOAT64_BACKEND, device=device)
        )


@cache
def get_runner(layout, device):
    """Return a runner whose parent stage outputs are reused by all tests of this module."""
    return make_node_runner(make_dataset(layout), device=device)


def plan_stage(runner, name, seed, overrides=None):
    """Plan stage `name` and compute its parents. `uncertainty` is the defense's stage."""
    overrides = {"attack": "nifa", "defense": "antidote", **(overrides or {})}
    values = make_quick_values(attack=overrides["attack"], defense=overrides["defense"])
    values |= {key: step_count for key, step_count in STEP_COUNTS.items() if key in values}
    parents = runner.plan(values | overrides, seed).parents
    stage = parents["attack" if name == "nifa" else "defense"]
    stage = stage.parents["uncertainty"] if name == "uncertainty" else stage
    for parent in stage.parents.values():
        runner.get_output(parent)
    return stage


def plan_pack(runner, name):
    if name == "nifa":
        variants = [{}, {"attack": "nifa_h", "attack.beta": 1}, {"attack": "nifa_u"}]
        variants.append({"attack.degree": 8, "attack.alpha": 2, "attack.pool": "train"})
    else:
        variants = [{}, {"attack": "fagnn", "defense": "both"}, {"attack": "none"}]
        variants.append({"protocol": "paper", "attack": "fate", "defense.beta": 3})
    variants[1][LEARNING_RATE_KEYS[name]] = 0.05
    pack = [plan_stage(runner, name, seed, values) for seed, values in enumerate(variants)]
    assert len({(stage.entry, stage.pack) for stage in pack}) == 1
    return pack


def assert_outputs_close(actual, expected):
    assert actual.arrays.keys() == expected.arrays.keys()
    for name, values in expected.arrays.items():
        # An edit stores its features as float32.
        tolerance = 1e-6 if values.dtype == np.float32 else 1e-8
        np.testing.assert_allclose(actual.arrays[name], values, rtol=tolerance, atol=1e-12)


@each_stage
@each_layout
@each_device
def test_pack_equals_its_members_computed_separately(name, layout, device, caplog):
    runner = get_runner(layout, device)
    pack = plan_pack(runner, name)
    for stage, output in zip(pack, runner.compute_pack(pack), strict=True):
        assert_outputs_close(output, *runner.compute_pack([stage]))
    assert "capture failed" not in caplog.text


@each_stage
@each_layout
@each_device
def test_diverging_member_does_not_affect_the_others(name, layout, device):
    runner = get_runner(layout, device)
    diverging = plan_stage(runner, name, 1, {LEARNING_RATE_KEYS[name]: 1e300})
    stable = plan_stage(runner, name, 2)
    error, output = runner.compute_pack([diverging, stable])
    assert isinstance(error, RunError)
    assert "diverged" in str(error)
    assert_outputs_close(output, *runner.compute_pack([stable]))


def test_member_with_too_few_candidates_does_not_affect_the_others():
    runner = get_runner("dense", "cpu")
    invalid = plan_stage(runner, "nifa", 1, {"attack.pool": "train", "attack.degree": 26})
    valid = plan_stage(runner, "nifa", 2)
    error, output = runner.compute_pack([invalid, valid])
    assert "fewer than the degree of 26" in str(error)
    assert_outputs_close(output, *runner.compute_pack([valid]))


@each_stage
@each_layout
def test_pack_is_capturable(name, layout):
    runner = get_runner(layout, "cpu")
    pack = plan_pack(runner, name)
    assert_capturable(lambda: runner.compute_pack(pack))


@each_stage
@each_layout
def test_operator_count_does_not_scale_with_seed_count(name, layout):
    runner = get_runner(layout, "cpu")
    pack = [plan_stage(runner, name, seed) for seed in range(10)]
    assert_batched(lambda: runner.compute_pack(pack[:1]), lambda: runner.compute_pack(pack))


@each_stage
@pytest.mark.parametrize("is_partitioned", [False, True])
def test_resumed_pack_equals_uninterrupted_one(name, is_partitioned, monkeypatch):
    if is_partitioned:
        monkeypatch.setattr("ray_fair.nn.perceptron._MIN_PARTITIONED_ROWS", 1)
        monkeypatch.setattr("ray_fair.nn.perceptron._MAX_BLOCK_ROWS", 16)
    runner = get_runner("dense", "cpu")
    pack = plan_pack(runner, name)
    expected = [dict(output.arrays) for output in runner.compute_pack(pack)]
    monkeypatch.setattr(runner, "context", CheckpointingContext(crash_at_save=2))
    with set_checkpoint_interval(2), pytest.raises(SimulatedCrash):
        runner.compute_pack(pack)
    np.testing.assert_equal([dict(output.arrays) for output in runner.compute_pack(pack)], expected)
    assert runner.context.shared_state["load_count"] == 1


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        *(("uncertainty", f"defense.{name}") for name in ("hidden", "samples")),
        *(("nifa", f"attack.{name}") for name in ("hidden", "nodes", "steps")),
    ],
)
def test_batch_key_covers_shapes_and_step_counts(name, parameter):
    runner = get_runner("dense", "cpu")
    assert plan_stage(runner, name, 1).pack != plan_stage(runner, name, 1, {parameter: 9}).pack
