"""A batch of decoders is one static tensor program. A run's results do not depend on the batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageContext
from ray_fair.data.sources import load_dataset
from ray_fair.link.decoders import edge_sampling
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.link.decoders.training import DecoderRun
from ray_fair.link.splits import split_edges
from tests.harness import needs_cuda
from tests.link.decoders.factories import (
    DECODER_EDGES,
    GRAPH_DECODERS,
    assert_results_close,
    create_features,
    create_run,
    create_training,
    fit_runs,
)
from tests.link.factories import (
    DEVICES,
)
from tests.training_checks import (
    CheckpointingContext,
    SimulatedCrash,
    assert_batched,
    assert_capturable,
    intercept_operators,
    set_checkpoint_interval,
)

for_each_decoder = pytest.mark.parametrize(("name", "edges"), DECODER_EDGES)


def create_mixed_runs(name, density=1, **values):
    """Return runs that differ in seed, split, features and every per-run hyperparameter."""
    weights = {"embedding_diversity": 0.5, "layer_diversity": 0.0, "expert_diversity": 3.0}
    variants = [
        {"seed": 1},
        {"seed": 2, "split_seed": 1, "lr": 0.02, "delta": 0.4, "selection": "loss"},
        {"seed": 3, "weight_decay": 0.01, "edge_dropout": 0.1, **weights},
        {"seed": 1, "features": create_features(density, 1), "selection": "last"},
    ]
    shared = {"features": create_features(density), "hidden": 8, **values}
    return [create_run(name, **shared | variant) for variant in variants]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("density", [1, 0.05])
@for_each_decoder
def test_batch_equals_single_runs(name, edges, density, device, monkeypatch):
    if density < 1:
        monkeypatch.setattr("ray_fair.nn.nodes._MIN_PADDED_ROWS", 0)
    runs = create_mixed_runs(name, density, edges=edges, epochs=2)
    for run, result in zip(runs, fit_runs(name, runs, StageContext(device)), strict=True):
        assert_results_close(result, fit_runs(name, [run], StageContext(device))[0], 1e-7)


@pytest.mark.parametrize("density", [1, 0.05])
@for_each_decoder
def test_epoch_is_capturable(name, edges, density, monkeypatch):
    # The epochs then include one that redraws FairDrop's sample and one that keeps it.
    monkeypatch.setattr(edge_sampling, "_FAIRDROP_PERIOD_EPOCHS", 3)
    runs = create_mixed_runs(name, density, edges=edges, epochs=3)
    assert_capturable(lambda: fit_runs(name, runs, dtype=torch.float32))


@for_each_decoder
def test_operator_count_is_independent_of_the_run_count(name, edges):
    runs = [create_run(name, seed, edges=edges, epochs=1) for seed in range(1, 11)]
    assert_batched(lambda: fit_runs(name, runs[:1]), lambda: fit_runs(name, runs))


@needs_cuda
@for_each_decoder
def test_replayed_cuda_graph_equals_eager_mode(name, edges, caplog):
    runs, context = create_mixed_runs(name, edges=edges, epochs=12), StageContext("cuda")
    replayed = create_training(name, runs, "cuda").fit(context)
    assert "capture failed" not in caplog.text
    eager = create_training(name, runs, "cuda").fit(context, is_static=False)
    for actual, expected in zip(replayed, eager, strict=True):
        assert_results_close(actual, expected, 1e-7)


@pytest.mark.parametrize("device", DEVICES)
@for_each_decoder
def test_resumed_run_equals_uninterrupted_run(name, edges, device, monkeypatch):
    # The resumed run first reuses FairDrop's saved sample, and later redraws it.
    monkeypatch.setattr(edge_sampling, "_FAIRDROP_PERIOD_EPOCHS", 5)
    runs = create_mixed_runs(name, edges=edges, epochs=5)[1:3]
    expected = fit_runs(name, runs, StageContext(device))
    context = CheckpointingContext(device, crash_at_save=2)
    with set_checkpoint_interval(2):
        with pytest.raises(SimulatedCrash):
            fit_runs(name, runs, context)
        resumed = fit_runs(name, runs, context)
        # The last checkpoint leaves no epoch to train.
        reloaded = fit_runs(name, runs, context)
    assert (context.shared_state["load_count"], context.shared_state["save_count"]) == (2, 3)
    for actual, result in zip(resumed + reloaded, 2 * expected, strict=True):
        assert_results_close(actual, result, 0 if device == "cpu" else 1e-7)


@pytest.mark.parametrize("device", DEVICES)
@for_each_decoder
def test_diverging_run_does_not_affect_its_batch(name, edges, device):
    run = create_run(name, edges=edges, epochs=3)
    diverging = create_run(name, edges=edges, epochs=3, lr=1e300)
    first, result, last = fit_runs(
        name, [diverging, run, replace(diverging, seed=2)], StageContext(device)
    )
    for error in (first, last):
        assert isinstance(error, RunError)
        assert "diverged" in str(error)
    assert_results_close(result, fit_runs(name, [run], StageContext(device))[0], 1e-7)


@pytest.mark.parametrize("poll_interval", [1, 32])
def test_each_selection_rule_keeps_its_epoch(poll_interval):
    def fit_run(**values):
        run = create_run("gcn", lr=0.3, **values)
        return fit_runs("gcn", [run])[0]

    logits_by_epoch = [fit_run(epochs=epoch_count).last for epoch_count in range(1, 9)]
    labels = torch.tensor(create_run("gcn").split.val.is_linked).double()
    losses = [
        binary_cross_entropy_with_logits(torch.tensor(logits.val), labels)
        for logits in logits_by_epoch
    ]
    with set_checkpoint_interval(poll_interval):
        results = {rule: fit_run(epochs=8, selection=rule) for rule in ("auc", "loss", "last")}
    expected = {
        "auc": np.argmax(results["auc"].curves["val_auc"]),
        "loss": np.argmin(losses),
        "last": 7,
    }
    assert len(set(expected.values())) == 3
    for rule, result in results.items():
        np.testing.assert_array_equal(result.best.test, logits_by_epoch[expected[rule]].test)
        np.testing.assert_array_equal(result.last.test, logits_by_epoch[-1].test)


def test_reports_the_first_best_epoch(runner):
    values = {"decoder.hidden": 16, "decoder.lr": 0.3}
    long_run = runner.run(values | {"decoder.epochs": 30})
    best_epoch = int(np.argmax(long_run.curves["val_auc"])) + 1
    assert best_epoch < 30
    np.testing.assert_equal(
        runner.run(values | {"decoder.epochs": best_epoch}).metrics, long_run.metrics
    )


@pytest.mark.parametrize("name", GRAPH_DECODERS)
def test_memory_grows_linearly_with_the_graph(name):
    def count_elements(node_count):
        graph = load_dataset("synthetic_text", nodes=node_count)
        split = split_edges(graph.edges, node_count, 1)
        run = DecoderRun(graph.features, split, DECODERS[name].params(hidden=4, epochs=1), 1)
        element_counts = []

        def record_output(operator_name, arguments, output):
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                element_counts.append(output.numel())

        with intercept_operators(record_output):
            fit_runs(name, [run], sensitive=graph.sensitive, dtype=torch.float32)
        return sum(element_counts)

    assert count_elements(4000) < 8.4 * count_elements(500)
