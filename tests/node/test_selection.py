"""Each selection rule, run through the trainer, equals a reference loop over all epochs."""

import math
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

from ray_fair.metrics.node import GroundTruth, compute_node_metrics
from ray_fair.nn.backend import Backend
from ray_fair.nn.module import BatchedModule, stack_modules
from ray_fair.nn.random import RunGenerators
from ray_fair.node.models.params import FairGNNParams, LayeredParams, MLPParams, SelectionRuleName
from ray_fair.node.selection import create_rule, create_validation
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer

EPOCH_COUNT, NODE_COUNT, RUN_COUNT = 25, 24, 24
EPSILON = 1e-12


class EpochCounter(BatchedModule):
    """A module whose `epoch` parameter identifies the snapshot that the trainer restored."""

    def __init__(self):
        super().__init__()
        self.epoch = nn.Parameter(torch.zeros(()))


def sample_run(rng, params_class, selection, class_count):
    """Return parameters, labels, and each epoch's logits, with ties and constant predictors."""
    values = {
        "selection": selection,
        "tolerance": rng.choice([0, 0.05, 0.2]),
        "fairness_weight": rng.choice([0, 1, 5]),
        "patience": rng.integers(1, 15),
        "min_epochs": rng.integers(0, 15),
        "min_accuracy": rng.choice([0.5, 0.7, 1]),
        "min_auc": rng.choice([0.5, 0.8]),
    }
    names = values.keys() & params_class.model_fields
    params = params_class(**{name: np.asarray(values[name]).item() for name in names})
    class_weights = rng.choice([1, 4]) ** np.arange(class_count)
    labels = rng.choice(class_count, NODE_COUNT, p=class_weights / class_weights.sum())
    labels[:class_count] = range(class_count)
    # With a single group, every gap is undefined.
    groups = rng.integers(1 if rng.random() < 0.1 else 2, size=NODE_COUNT)
    signals = rng.choice([-1, 0.3, 1, 2]) * rng.random((EPOCH_COUNT, 1, 1))
    logits = signals * np.eye(class_count)[labels] + rng.normal(
        size=(EPOCH_COUNT, NODE_COUNT, class_count)
    )
    logits[rng.random(EPOCH_COUNT) < 0.15] = np.eye(class_count)[np.bincount(labels).argmax()]
    truth = GroundTruth(torch.tensor(labels), torch.tensor(groups), class_count, 2)
    return params, truth, torch.tensor(logits[rng.integers(EPOCH_COUNT, size=EPOCH_COUNT)])


def compute_history(params, truth, logits, protocol):
    """Return one dictionary of metrics per epoch, up to the early stop."""
    columns = {
        name: values.tolist()
        for name, values in compute_node_metrics(logits, truth, protocol).items()
    }
    rows, best_score, best_epoch = [], -math.inf, 0
    for epoch, epoch_logits in enumerate(logits):
        row = {name: values[epoch] for name, values in columns.items()}
        row["loss"] = nn.functional.cross_entropy(epoch_logits, truth.labels).item()
        row["gaps"] = row["delta_sp"] + row["delta_eo_pos" if truth.classes == 2 else "delta_eo"]
        rows.append(row)
        score = -row["loss"] if params.selection == "loss" else row["accuracy"]
        if score > best_score:
            best_score, best_epoch = score, epoch
        can_stop = isinstance(params, LayeredParams) and epoch > params.min_epochs
        if can_stop and epoch - best_epoch >= params.patience:
            break
    return rows


def compute_significant_gains(truth, rows):
    """Return the gain of each epoch that is not collapsed."""
    gains = {}
    for epoch, row in enumerate(rows):
        gain = (truth.classes * row["balanced_accuracy"] - 1) / (truth.classes - 1)
        variance = 0
        for label, label_count in enumerate(truth.labels.bincount().tolist()):
            shares = row[f"predicted_share_{label}"], label_count / NODE_COUNT
            variance += max(share * (1 - share) for share in shares) / label_count
        if gain > max(0.05, 2 * math.sqrt(variance) / (truth.classes - 1)) + EPSILON:
            gains[epoch] = gain
    return gains


def select_reference_epoch(params, truth, rows, protocol):
    """Return the epoch and the names of its notes. `max` and `min` return the first extremum."""
    epochs, notes = range(len(rows)), set()
    max_accuracy_epoch = max(epochs, key=lambda candidate: rows[candidate]["accuracy"])
    if params.selection == "accuracy":
        return max_accuracy_epoch, notes
    if params.selection == "loss":
        return min(epochs, key=lambda candidate: rows[candidate]["loss"]), notes
    if params.selection == "last":
        return epochs[-1], notes

    utilities = ["auc", "f1_pos", "accuracy"] if truth.classes == 2 else ["accuracy"]
    best = {name: max(row[name] for row in rows) for name in utilities}
    gains = compute_significant_gains(truth, rows)
    qualified = [
        candidate for candidate in gains if gains[candidate] >= 0.75 * max(gains.values()) - EPSILON
    ]
    best_accuracy = max((rows[candidate]["accuracy"] for candidate in qualified), default=0)
    min_accuracy = best_accuracy - params.tolerance - EPSILON
    eligible = [candidate for candidate in qualified if rows[candidate]["accuracy"] >= min_accuracy]
    scores = [-row["gaps"] for row in rows]
    if params.selection == "utility":
        weight = params.fairness_weight
        scores = [sum(row[name] for name in utilities) - weight * row["gaps"] for row in rows]
        eligible = epochs if protocol == "paper" else eligible
    elif params.selection == "near_best":
        allowed = epochs if protocol == "paper" else qualified
        for percent in range(95, 89, -1):
            bounds = {name: percent / 100 * value - EPSILON for name, value in best.items()}
            if eligible := [
                candidate
                for candidate in allowed
                if all(rows[candidate][name] >= bounds[name] for name in bounds)
            ]:
                break
        else:
            best_accuracy = max((rows[candidate]["accuracy"] for candidate in allowed), default=0)
            eligible = [
                candidate for candidate in allowed if rows[candidate]["accuracy"] == best_accuracy
            ]
            notes.add("below_thresholds")
    elif protocol == "paper" and isinstance(params, FairGNNParams):
        above_thresholds = [
            candidate
            for candidate in epochs
            if rows[candidate]["accuracy"] > params.min_accuracy
            and rows[candidate]["auc"] > params.min_auc
        ]
        eligible, notes = (
            (above_thresholds, notes) if above_thresholds else (eligible, {"below_thresholds"})
        )
    if defined := [candidate for candidate in eligible if not math.isnan(scores[candidate])]:
        return max(defined, key=scores.__getitem__), notes
    return max(gains, key=gains.get, default=max_accuracy_epoch), notes | {"degenerate"}


@pytest.mark.parametrize("selection", get_args(SelectionRuleName))
@pytest.mark.parametrize("protocol", ["strict", "paper"])
@pytest.mark.parametrize(
    ("params_class", "class_count", "poll_interval"),
    [(LayeredParams, 2, 4), (LayeredParams, 3, 32), (MLPParams, 2, 3), (FairGNNParams, 2, 2)],
)
def test_rule_equals_the_reference(selection, protocol, params_class, class_count, poll_interval):
    rng = np.random.default_rng([poll_interval, len(selection), len(protocol)])
    runs = [sample_run(rng, params_class, selection, class_count) for _ in range(RUN_COUNT)]
    params, truths, logits = zip(*runs, strict=True)
    generators = RunGenerators(range(RUN_COUNT), Backend())
    counter = stack_modules([EpochCounter() for _ in runs], generators)
    trainer = Trainer(counter, [OptimizerSettings(0.1)] * RUN_COUNT, poll_interval=poll_interval)
    logits_by_epoch = iter(torch.stack(logits, 1))

    def run_epoch():
        trainer.validate(next(logits_by_epoch))
        counter.epoch.data += 1

    results = trainer.fit(run_epoch, EPOCH_COUNT, create_validation(truths, params, protocol))
    for run, result, restored_epoch in zip(runs, results, counter.epoch.tolist(), strict=True):
        rows = compute_history(*run, protocol)
        epoch, notes = select_reference_epoch(*run[:2], rows, protocol)
        assert result.history["accuracy"].tolist() == [row["accuracy"] for row in rows]
        assert (result.epoch, restored_epoch, set(result.notes)) == (epoch, epoch, notes)


def select_epoch(recalls, gaps, selection="gaps", protocol="strict", class_counts=(60, 40)):
    """Select among epochs with the given (class 0, class 1) `recalls`."""
    labels = torch.arange(2).repeat_interleave(torch.tensor(class_counts))
    rule = create_rule(MLPParams(selection=selection), GroundTruth(labels, labels, 2, 2), protocol)
    recalls, priors = np.array(recalls), np.array(class_counts) / len(labels)
    positive_shares = priors[0] * (1 - recalls[:, 0]) + priors[1] * recalls[:, 1]
    history = {
        "accuracy": recalls @ priors,
        "balanced_accuracy": recalls.mean(1),
        "predicted_share_0": 1 - positive_shares,
        "predicted_share_1": positive_shares,
        "delta_sp": np.array(gaps),
        "delta_eo": 0,
    }
    return rule.select_epoch(history, len(gaps))


def test_selects_lowest_gap_within_accuracy_tolerance():
    recalls = [(accuracy, accuracy) for accuracy in (0.6, 0.87, 0.88, 0.9, 0.89)]
    assert select_epoch(recalls, [0, 0.1, 0.2, 0.3, 0.2]) == (2, {})
    assert select_epoch([(0.9, 0.9)] * 2, [np.nan, 1]) == (1, {})


@pytest.mark.parametrize(
    ("recalls", "gaps"),
    [
        ([(0.98, 0), (1, 0.05), (1, 0.05)], [0, 0.2, 0.1]),
        ([(0.7, 0.7), (0.9, 0.9), (0.9, 0.9)], [np.nan] * 3),
    ],
)
def test_fallback_epoch_is_flagged_as_degenerate(recalls, gaps):
    epoch, notes = select_epoch(recalls, gaps)
    assert (epoch, list(notes)) == (1, ["degenerate"])


@pytest.mark.parametrize("selection", ["gaps", "utility", "near_best"])
def test_imbalanced_labels_never_select_a_low_gain_epoch(selection):
    # The first three epochs are at least as accurate as the majority class, with almost no gap.
    recalls, gaps = [(1, 0), (1, 0.02), (1, 0.12), (0.94, 0.4)], [0, 0.001, 0.01, 0.1]
    assert select_epoch(recalls, gaps, selection, class_counts=(450, 50))[0] == 3


def test_paper_protocol_keeps_the_authors_utility_rule():
    recalls, gaps = [(1, 0), (0.94, 0.4)], [0, 0.1]
    assert select_epoch(recalls, gaps, "utility", "paper", (450, 50)) == (0, {})
