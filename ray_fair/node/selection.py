"""The values of `model.selection`: the epoch selection rules of node models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy

from ray_fair.core.registry import Protocol
from ray_fair.core.results import DEGENERATE
from ray_fair.core.utility import (
    compute_collapsed_mask,
    compute_gain,
    compute_min_gain,
    compute_qualified_mask,
)
from ray_fair.metrics.node import GroundTruth, compute_node_metrics
from ray_fair.node.models.params import EarlyStoppingParams, FairGNNParams, NodeTrainingParams
from ray_fair.training.selection import BestMetric, EarlyStopping, History, SelectionRule
from ray_fair.training.trainer import TRAIN_LOSS, Validation

_BEST_ACCURACY, _LOWEST_LOSS = BestMetric("accuracy"), BestMetric("loss", minimize=True)
_CURVE_METRICS = ("accuracy", "delta_sp", "delta_eo", "delta_eo_pos")
_NEAR_BEST_FRACTIONS = (0.95, 0.94, 0.93, 0.92, 0.91, 0.90)
_EPSILON = 1e-12


def create_validation(
    truths: Sequence[GroundTruth], run_params: Sequence[NodeTrainingParams], protocol: Protocol
) -> Validation:
    """Return the validation of a batch, from each run's validation labels and parameters."""
    stacked_truth = stack_truths(truths)
    rules = [
        create_rule(params, truth, protocol)
        for params, truth in zip(run_params, truths, strict=True)
    ]
    # The AUC requires a sort, which costs as much as training a linear model.
    needs_auc = any(isinstance(rule, FairRule) for rule in rules)

    def compute_metrics(logits: Tensor) -> dict[str, Tensor]:
        metrics = compute_node_metrics(logits, stacked_truth, protocol, with_auc=needs_auc)
        if _LOWEST_LOSS in rules:
            labels = stacked_truth.labels.expand(logits.shape[:-1])
            losses = cross_entropy(logits.movedim(-1, 1), labels, reduction="none")
            metrics["loss"] = losses.mean(-1)
        return metrics

    early_stopping = [
        EarlyStopping(
            _LOWEST_LOSS if params.selection == "loss" else _BEST_ACCURACY,
            params.patience,
            params.min_epochs,
        )
        for params in run_params
        if isinstance(params, EarlyStoppingParams)
    ]
    return Validation(compute_metrics, rules, early_stopping or None)


def stack_truths(truths: Sequence[GroundTruth]) -> GroundTruth:
    """Stack the labels and groups of several runs to shape (runs, nodes)."""
    labels = torch.stack([truth.labels for truth in truths])
    groups = torch.stack([truth.groups for truth in truths])
    return GroundTruth(labels, groups, truths[0].classes, truths[0].group_count)


def create_rule(
    params: NodeTrainingParams, truth: GroundTruth, protocol: Protocol
) -> SelectionRule:
    """Return the rule that `params.selection` names, for the validation labels in `truth`."""
    simple_rules = {"accuracy": _BEST_ACCURACY, "loss": _LOWEST_LOSS, "last": SelectionRule()}
    if params.selection in simple_rules:
        return simple_rules[params.selection]
    fair_rules = {"gaps": FairRule, "utility": UtilityRule, "near_best": NearBestRule}
    return fair_rules[params.selection](params, truth.count_classes(), protocol)


def extract_curves(history: History) -> dict[str, list[float]]:
    """Return the per-epoch training loss and validation metrics that a run records."""
    curves = {f"val_{name}": history[name] for name in _CURVE_METRICS}
    curves = {TRAIN_LOSS: history[TRAIN_LOSS], **curves} if TRAIN_LOSS in history else curves
    return {name: values.tolist() for name, values in curves.items() if not np.isnan(values).all()}


def sum_gaps(history: History) -> np.ndarray:
    """Return ΔSP + ΔEO: for two classes, the ΔEO of the positive one."""
    is_binary = "f1_pos" in history
    return history["delta_sp"] + history["delta_eo_pos" if is_binary else "delta_eo"]


def get_utilities(history: History) -> list[np.ndarray]:
    """Return the AUC, F1 and accuracy; for more than two classes, the accuracy alone."""
    return [history[name] for name in ("auc", "f1_pos", "accuracy") if name in history]


def compute_gains(
    metrics: Mapping[str, ArrayLike], class_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gains over a constant predictor, and the thresholds for `compute_collapsed_mask`.

    Args:
        metrics: Validation metrics, as scalars or with one value per epoch.
        class_counts: The number of validation nodes of each class.
    """
    predicted_shares = [metrics[f"predicted_share_{label}"] for label in range(len(class_counts))]
    gains = compute_gain(metrics["balanced_accuracy"], class_counts)
    return gains, compute_min_gain(class_counts, np.stack(predicted_shares, -1))


@dataclass(frozen=True, eq=False)
class FairRule(SelectionRule):
    """Selects the first eligible epoch with the lowest gaps.

    An epoch is eligible if it is qualified (see `core.utility`), and its accuracy is within
    `params.tolerance` of the most accurate qualified epoch's.
    """

    params: NodeTrainingParams
    class_counts: np.ndarray
    protocol: Protocol

    def compute_scores(self, history: History) -> np.ndarray:
        """Return one score per epoch. Higher is better."""
        return -sum_gaps(history)

    def get_constrained_metrics(self, history: History) -> list[np.ndarray]:
        """Return the metrics, besides the gain, that eligibility bounds from below."""
        return [history["accuracy"]]

    def compute_significant_gains(self, history: History) -> np.ndarray:
        """Return each epoch's gain, or -inf if the epoch is collapsed."""
        gains, min_gains = compute_gains(history, self.class_counts)
        return np.where(compute_collapsed_mask(gains, min_gains), -np.inf, gains)

    def find_qualified_epochs(self, history: History) -> np.ndarray:
        """Return a mask of the epochs that `core.utility.compute_qualified_mask` accepts."""
        gains = self.compute_significant_gains(history)
        return compute_qualified_mask(gains, np.isneginf(gains))

    def find_eligible_epochs(self, history: History) -> tuple[np.ndarray, dict[str, str]]:
        """Return a boolean mask of the eligible epochs, and notes on any fallback rule used."""
        accuracy, params, notes = history["accuracy"], self.params, {}
        if self.protocol == "paper" and isinstance(params, FairGNNParams):
            exceeds_thresholds = (accuracy > params.min_accuracy) & (
                history["auc"] > params.min_auc
            )
            if exceeds_thresholds.any():
                return exceeds_thresholds, {}
            notes["below_thresholds"] = "no epoch exceeds the thresholds: used the strict rule"
        is_qualified = self.find_qualified_epochs(history)
        min_accuracy = accuracy.max(initial=0, where=is_qualified) - params.tolerance
        return is_qualified & (accuracy >= min_accuracy - _EPSILON), notes

    def find_fallback_epoch(self, history: History) -> int:
        """Return the epoch with the highest gain, or the most accurate if all are collapsed."""
        gains = self.compute_significant_gains(history)
        return int((history["accuracy"] if np.isneginf(gains).all() else gains).argmax())

    def select_epoch(self, history: History, epoch_count: int) -> tuple[int, dict[str, str]]:
        is_eligible, notes = self.find_eligible_epochs(history)
        scores = np.where(is_eligible, self.compute_scores(history), np.nan)
        if not np.isnan(scores).all():
            return int(np.nanargmax(scores)), notes
        reason = (
            "the selection criterion is undefined on the validation nodes"
            if is_eligible.any()
            else "no epoch is better than a constant predictor on the validation nodes"
        )
        return self.find_fallback_epoch(history), {**notes, DEGENERATE: reason}

    def filter_candidates(self, history: History, epochs: np.ndarray) -> np.ndarray:
        """Drop each epoch that a preferred epoch matches in gain and every constrained metric."""
        ranked = epochs[np.argsort(-self.compute_scores(history)[epochs], kind="stable")]
        columns = [self.compute_significant_gains(history), *self.get_constrained_metrics(history)]
        metrics = np.stack(columns, 1)[ranked]
        is_dominated = np.tril((metrics[None] >= metrics[:, None]).all(-1), -1).any(1)
        return np.append(ranked[~is_dominated], self.find_fallback_epoch(history))


class UtilityRule(FairRule):
    """FairVGNN's rule: the highest utility minus the weighted gaps."""

    def compute_scores(self, history: History) -> np.ndarray:
        return sum(get_utilities(history)) - self.params.fairness_weight * sum_gaps(history)

    def find_eligible_epochs(self, history: History) -> tuple[np.ndarray, dict[str, str]]:
        if self.protocol == "paper":
            return np.ones(len(history["accuracy"]), bool), {}
        return super().find_eligible_epochs(history)


class NearBestRule(FairRule):
    """Benchmark-GraphFairness's rule: the lowest gaps within 95% of every best utility.

    If no epoch is eligible, the fraction is lowered to 90% in steps of one percentage point.
    """

    def get_constrained_metrics(self, history: History) -> list[np.ndarray]:
        return get_utilities(history)

    def find_eligible_epochs(self, history: History) -> tuple[np.ndarray, dict[str, str]]:
        utilities, accuracy = np.nan_to_num(get_utilities(history)), history["accuracy"]
        best_utilities = utilities.max(1, keepdims=True)
        is_allowed = self.find_qualified_epochs(history) | (self.protocol == "paper")
        for fraction in _NEAR_BEST_FRACTIONS:
            is_eligible = is_allowed & (utilities >= fraction * best_utilities - _EPSILON).all(0)
            if is_eligible.any():
                return is_eligible, {}
        is_most_accurate = accuracy == accuracy.max(initial=0, where=is_allowed)
        note = "no epoch is within 90% of every best utility: selected the most accurate"
        return is_allowed & is_most_accurate, {"below_thresholds": note}
