"""The rule that rejects collapsed predictors, on generated predictions and on trained models."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from ray_fair.core.objectives import NODE_METRICS
from ray_fair.core.utility import GAIN, MIN_GAIN, compute_qualified_mask, get_gain, is_collapsed
from ray_fair.data.sources import load_dataset
from ray_fair.metrics.node import GroundTruth, evaluate_logits
from ray_fair.node.selection import compute_gains
from ray_fair.pipelines import node_plan
from ray_fair.report.analysis.selection import select_configuration
from tests.harness import InMemoryRunner


def evaluate_predictions(labels, predictions, class_count=2):
    """Return the validation metrics that a node run records."""
    truth = GroundTruth(torch.tensor(labels), torch.arange(len(labels)) % 2, class_count, 2)
    metrics, _ = evaluate_logits(torch.eye(class_count)[predictions], truth, "strict")
    gain, min_gain = compute_gains(metrics, truth.count_classes())
    return {f"val_{name}": value for name, value in metrics.items()} | {
        GAIN: gain,
        MIN_GAIN: min_gain,
    }


def drop_gains(metrics):
    return {name: value for name, value in metrics.items() if name not in (GAIN, MIN_GAIN)}


@pytest.mark.parametrize("class_counts", [(50, 50), (450, 50), (90, 9, 1), (30, 0, 30, 30)])
def test_gain_is_0_for_constant_and_1_for_perfect_predictor(class_counts):
    class_count = len(class_counts)
    labels = np.repeat(np.arange(class_count), class_counts)
    for label in np.unique(labels):
        constant = evaluate_predictions(labels, np.full_like(labels, label), class_count)
        assert constant[GAIN] == pytest.approx(0)
        assert is_collapsed(constant)
    perfect = evaluate_predictions(labels, labels, class_count)
    assert perfect[GAIN] == pytest.approx(1)
    assert not is_collapsed(perfect)


@pytest.mark.parametrize(
    ("class_counts", "true_positive_count"), [((175, 75), 1), ((450, 50), 2), ((5840, 1660), 30)]
)
def test_nearly_constant_predictor_is_collapsed(class_counts, true_positive_count):
    labels = np.repeat([0, 1], class_counts)
    predictions = np.zeros_like(labels)
    predictions[-true_positive_count:] = 1
    for metrics in (
        evaluate_predictions(labels, predictions),
        evaluate_predictions(1 - labels, 1 - predictions),
    ):
        assert is_collapsed(metrics)
        assert is_collapsed(drop_gains(metrics))


def test_ignoring_a_rare_class_is_not_collapsed():
    labels = np.repeat([0, 1, 2], [100, 100, 1])
    predictions = np.repeat([0, 1, 0], [80, 100, 21])
    assert not is_collapsed(evaluate_predictions(labels, predictions, 3))


@pytest.mark.parametrize("priors", [(0.5, 0.5), (0.9, 0.1), (0.6, 0.3, 0.1)])
@pytest.mark.parametrize("is_stratified", [False, True])
def test_random_predictions_are_almost_always_collapsed(priors, is_stratified):
    rng, class_count = np.random.default_rng(0), len(priors)
    labels = rng.choice(class_count, 300, p=priors)
    samples = rng.choice(class_count, (200, 300), p=priors if is_stratified else None)
    collapsed = [is_collapsed(evaluate_predictions(labels, row, class_count)) for row in samples]
    assert np.mean(collapsed) >= 0.94


def test_gain_is_derived_from_the_metrics_of_older_records():
    rng = np.random.default_rng(0)
    for _ in range(200):
        labels = (rng.random(30) < rng.choice([0, 0.1, 0.5, 1])).astype(int)
        predictions = np.where(rng.random(30) < rng.choice([0, 0.3, 1]), rng.integers(2), labels)
        metrics = evaluate_predictions(labels, predictions)
        if len(set(labels)) == 2:
            assert get_gain(drop_gains(metrics)) == pytest.approx(metrics[GAIN], abs=1e-9)
        else:
            assert is_collapsed(metrics)


@pytest.mark.parametrize(
    ("auc", "accuracy", "expected"), [(0.95, 0.9, False), (0.487, 0.7, True), (0.9, 0.501, True)]
)
def test_auc_or_link_accuracy_near_chance_is_collapsed(auc, accuracy, expected):
    assert is_collapsed({"val_auc": auc, "val_accuracy": accuracy}) == expected


def test_unknown_gain_is_neither_collapsed_nor_unqualified():
    assert not is_collapsed({"val_accuracy": 0.5, GAIN: math.nan})
    assert compute_qualified_mask([math.nan, 0.8, 0.5]).tolist() == [True, True, False]


def test_excluded_candidate_does_not_set_the_best_gain():
    assert compute_qualified_mask([0.9, 0.4, 0.3, 0.29], [1, 0, 0, 0]).tolist() == [0, 1, 1, 0]
    assert not compute_qualified_mask([0.9], True).any()
    assert compute_qualified_mask([]).size == 0


def test_selection_matches_documented_example():
    labels, rows = np.repeat([1, 0], [50, 450]), []
    candidates = {
        "A": (1, 0, 1),
        "B": (7, 3, 3),
        "C": (18, 11, 8),
        "D": (21, 11, 12),
        "E": (21, 32, 5),
    }
    for name, (true_positive_count, false_positive_count, gap) in candidates.items():
        predictions = np.r_[
            np.arange(50) < true_positive_count, np.arange(450) < false_positive_count
        ]
        metrics = evaluate_predictions(labels, predictions.astype(int))
        metrics |= {"val_delta_sp": gap / 100, "val_delta_eo": 0}
        rows.append(metrics | {"configuration": name, "collapsed": is_collapsed(metrics)})
    runs = pd.DataFrame(rows).assign(seed=1, status="finished", notes=None)
    assert runs[GAIN].round(3).tolist() == [0.02, 0.133, 0.336, 0.396, 0.349]
    assert runs[MIN_GAIN][0] == pytest.approx(0.089, abs=5e-4)
    assert runs["collapsed"].tolist() == [True, False, False, False, False]
    assert select_configuration(runs, NODE_METRICS)["configuration"].tolist() == ["C"]


def test_imbalanced_labels_collapse_only_with_noise_features():
    rng, dataset = np.random.default_rng(0), load_dataset("synthetic_social")
    labels = (rng.random(len(dataset.labels)) < 0.1).astype(dataset.labels.dtype)
    features = rng.normal(1.2 * labels[:, None], size=(len(labels), 2)).astype(np.float32)
    runner = InMemoryRunner(replace(dataset, labels=labels, features=features), node_plan)
    settings = {"model": "mlp", "model.epochs": 60, "model.lr": 0.02, "model.selection": "gaps"}
    output = runner.run(settings)
    assert not output.collapsed
    assert output.metrics["val_f1_pos"] > 0.25
    assert output.metrics["val_delta_sp"] > min(output.curves["val_delta_sp"])
    noise = rng.normal(size=features.shape).astype(np.float32)
    noise_runner = InMemoryRunner(replace(dataset, labels=labels, features=noise), node_plan)
    assert noise_runner.run(settings).collapsed
