"""A run's results depend neither on its batch nor on interruptions, and its epoch is static."""

from dataclasses import replace

import pytest

from ray_fair.nn.backend import Backend
from ray_fair.node.fit import Diverged
from ray_fair.node.task import Task
from ray_fair.node.training import NodeRun
from tests.node.factories import each_layout, make_dataset
from tests.node.models.batches import (
    assert_batch_equals_single_runs,
    assert_fits_equal_single_runs,
    assert_resume_equals_uninterrupted,
    each_capture_case,
    make_mixed_runs,
    make_runs_sharing_graphs,
)
from tests.node.models.helpers import (
    assert_equal_fits,
    each_model,
    lower_row_thresholds,
    make_params,
    make_task,
    remove_inter_group_edges,
    train_runs,
)
from tests.training_checks import assert_batched, assert_capturable


@each_model
@each_layout
def test_batch_with_dropout_equals_single_runs(name, layout):
    runs = make_mixed_runs(name, layout, dropout=0.3, estimator_epochs=20)
    assert_batch_equals_single_runs(name, runs)


@each_model
@each_layout
@pytest.mark.parametrize("make_runs", [make_mixed_runs, make_runs_sharing_graphs])
def test_batch_without_dropout_equals_single_runs(name, layout, make_runs):
    runs = make_runs(name, layout, dropout=0.0, epochs=2)
    assert_fits_equal_single_runs(name, train_runs(name, runs)[1::2], runs[1::2])


@each_model
def test_deep_batch_equals_single_runs_under_paper_protocol(name):
    runs = make_mixed_runs(name, "sparse", layers=4, dropout=0.5, epochs=2)
    assert_batch_equals_single_runs(name, runs[:4], "paper")


@each_model
@pytest.mark.parametrize(("layout", "dropout"), [("dense", 0.5), ("sparse", 0.0)])
def test_batch_equals_single_runs_with_padded_node_sets(name, layout, dropout, monkeypatch):
    lower_row_thresholds(monkeypatch)
    runs = make_mixed_runs(name, layout, dropout=dropout, epochs=2)
    assert_batch_equals_single_runs(name, runs[2:4])


@each_model
def test_batch_with_different_signatures_equals_single_runs(name):
    task = make_task("sparse")
    densified = replace(task.graph, features=task.graph.features.toarray())
    graphs = task.graph, densified, remove_inter_group_edges(task.graph)
    tasks = [replace(task, graph=graph) for graph in graphs]
    tasks.append(replace(task, val=task.val.exclude_nodes(task.val.nodes[:3])))
    params = make_params(name, dropout=0.3, epochs=2)
    assert_batch_equals_single_runs(name, [NodeRun(task, params, 1) for task in tasks])


@each_model
@pytest.mark.parametrize(
    ("layout", "make_runs"), [("sparse", make_mixed_runs), ("dense", make_runs_sharing_graphs)]
)
def test_diverged_run_does_not_affect_its_batch(name, layout, make_runs):
    runs = make_runs(name, layout, dropout=0.3)[:3]
    expected = train_runs(name, runs)
    runs[1] = replace(runs[1], params=runs[1].params.model_copy(update={"lr": 1e308}))
    fits = train_runs(name, runs)
    assert isinstance(fits.pop(1), Diverged)
    del expected[1], runs[1]
    assert_equal_fits(fits, expected, runs)


@pytest.mark.parametrize("name", ["gcn", "sgc"])
def test_early_stop_does_not_affect_its_batch(name, monkeypatch):
    monkeypatch.setattr("ray_fair.training.trainer._MAX_POLL_INTERVAL", 8)
    runs = make_mixed_runs(name, "dense", epochs=12)
    fits = train_runs(name, runs)
    assert [len(fit.curves["val_accuracy"]) for fit in fits] == [12, 12, 12, 2, 12, 12]
    assert_fits_equal_single_runs(name, fits, runs)


@each_model
def test_resumed_training_equals_uninterrupted_exactly(name):
    runs = make_mixed_runs(name, "sparse", Backend(), dropout=0.3, epochs=4, estimator_epochs=30)
    assert_resume_equals_uninterrupted(name, runs[2:5], rtol=0, atol=0)


@each_model
@each_capture_case
def test_epoch_is_capturable(name, layout, make_runs, values):
    runs = make_runs(name, layout, Backend(), epochs=3, estimator_epochs=30, **values)
    assert_capturable(lambda: train_runs(name, runs))


@each_model
@each_layout
def test_operator_count_does_not_scale_with_seed_count(name, layout):
    dataset, params = make_dataset(layout), make_params(name, epochs=2, estimator_epochs=20)
    runs = [
        NodeRun(Task.from_dataset(dataset, seed, Backend()), params, seed) for seed in range(10)
    ]
    assert_batched(lambda: train_runs(name, runs[:1]), lambda: train_runs(name, runs))
