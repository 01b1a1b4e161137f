"""Batches whose runs differ in every setting that can vary in a pack, and assertions on them."""

from dataclasses import replace

import pytest

from ray_fair.node.task import Task
from ray_fair.node.training import NodeRun
from tests.node.factories import FLOAT64_BACKEND, make_dataset
from tests.node.models.helpers import (
    assert_equal_fits,
    inject_nodes,
    make_params,
    mask_training_nodes,
    train_runs,
)
from tests.training_checks import (
    CheckpointingContext,
    SimulatedCrash,
    disable_capture,
    set_checkpoint_interval,
)

HYPERPARAMETERS = [
    {},
    {"lr": 0.05, "eps": 0.05, "alpha": 1.0, "delta": 1.0, "eta": 0.5, "selection": "loss"},
    {"weight_decay": 0.01, "density": 2.0, "beta": 0.0, "alpha_max": 0.3, "selection": "last"},
    {"lr": 1e-9, "patience": 1, "min_epochs": 0, "selection": "accuracy"},
    {"selection": "utility", "fairness_weight": 3.0, "tolerance": 0.2, "beta": 0.5},
    {"selection": "near_best"},
]


def make_mixed_runs(name, layout, backend=FLOAT64_BACKEND, node_count=160, **values):
    """Return six runs with different splits, attacked graphs and training sets."""
    dataset = make_dataset(layout, node_count=node_count)
    first, second, third = (
        Task.from_dataset(dataset, split_seed, backend) for split_seed in (1, 2, 3)
    )
    tasks = [
        first,
        replace(first, graph=inject_nodes(first.graph, 3, seed=1)),
        mask_training_nodes(replace(second, graph=first.graph)),
        replace(second, graph=inject_nodes(second.graph, 70, seed=2)),
        mask_training_nodes(replace(third, graph=inject_nodes(third.graph, 1, seed=3)), 2),
        first,
    ]
    return [
        NodeRun(task, make_params(name, **values, **hyperparameters), seed)
        for seed, (task, hyperparameters) in enumerate(zip(tasks, HYPERPARAMETERS, strict=True))
    ]


def make_runs_sharing_graphs(name, layout, backend=FLOAT64_BACKEND, **values):
    """Return two groups of three adjacent runs. A group shares its task object and its seed."""
    mixed_runs = make_mixed_runs(name, layout, backend, **values)
    return [
        NodeRun(mixed_runs[index // 3 * 3].task, run.params, index // 3)
        for index, run in enumerate(mixed_runs)
    ]


each_capture_case = pytest.mark.parametrize(
    ("layout", "make_runs", "values"),
    [
        pytest.param(
            "dense", make_runs_sharing_graphs, {"dropout": 0.0, "layers": 2}, id="dense-shared"
        ),
        pytest.param("sparse", make_mixed_runs, {"dropout": 0.0, "layers": 2}, id="sparse"),
        pytest.param("dense", make_mixed_runs, {"dropout": 0.5, "layers": 2}, id="dense-dropout"),
        pytest.param("sparse", make_mixed_runs, {"dropout": 0.3, "layers": 3}, id="sparse-deep"),
    ],
)


def assert_fits_equal_single_runs(name, fits, runs, protocol="strict", **tolerances):
    """Assert that each of `fits` equals its run, trained eagerly in a batch of one."""
    with disable_capture():
        expected = [train_runs(name, [run], protocol)[0] for run in runs]
    assert_equal_fits(fits, expected, runs, **tolerances)


def assert_batch_equals_single_runs(name, runs, protocol="strict"):
    assert_fits_equal_single_runs(name, train_runs(name, runs, protocol), runs, protocol)


def assert_resume_equals_uninterrupted(name, runs, **tolerances):
    """Save a checkpoint every 2 epochs, and crash and resume after each one."""
    device = runs[0].task.backend.device
    expected = train_runs(name, runs)
    uninterrupted_context, interrupted_context = (
        CheckpointingContext(device),
        CheckpointingContext(device),
    )
    with set_checkpoint_interval(2):
        checkpointed_fits = train_runs(name, runs, context=uninterrupted_context)
        save_count = uninterrupted_context.shared_state["save_count"]
        for save_number in range(1, save_count + 1):
            interrupted_context.shared_state["crash_at_save"] = save_number
            with pytest.raises(SimulatedCrash):
                train_runs(name, runs, context=interrupted_context)
        resumed_fits = train_runs(name, runs, context=interrupted_context)
    assert save_count > 1
    assert interrupted_context.shared_state["save_count"] == save_count, (
        "the resumed training repeated epochs"
    )
    assert_equal_fits(checkpointed_fits, expected, runs, **tolerances)
    assert_equal_fits(resumed_fits, expected, runs, **tolerances)
