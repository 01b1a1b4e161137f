"""Batched accuracy and group fairness metrics of node classification."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ray_fair.core.registry import Protocol
from ray_fair.metrics.ranking import compute_auc

_UNDEFINED_REASONS = {
    "auc": "the nodes are all of one class",
    "f1_pos": "no node has class 1 as its label or prediction",
}


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The labels and groups of the evaluated nodes. Nodes of group -1 are excluded from the gaps.

    Both tensors have shape (nodes,), or (runs, nodes) for a batch of runs.
    """

    labels: Tensor
    groups: Tensor
    classes: int
    group_count: int

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the labels and groups at the indices `rows`."""
        return replace(self, labels=self.labels[rows], groups=self.groups[rows])

    def count_classes(self) -> np.ndarray:
        """Return a single run's node count per class, shape (classes,)."""
        return self.labels.bincount(minlength=self.classes).cpu().numpy()


def compute_node_metrics(
    logits: Tensor, truth: GroundTruth, protocol: Protocol, *, with_auc: bool = True
) -> dict[str, Tensor]:
    """Compute the metrics of a batch of predictors.

    Args:
        logits: Shape (..., nodes, classes).
        truth: The labels and groups, broadcastable to shape (..., nodes).
        protocol: An undefined per-class recall gap counts as 0 under `paper`, and is skipped
            under `strict`.
        with_auc: Whether to include the AUC, which requires a sort.

    Returns:
        For each metric name, float64 fractions of shape (...), NaN where undefined.
    """
    counts = _count_confusions(logits.max(-1).indices, truth)
    confusion, group_confusions = counts.sum(-3), counts[..., 1:, :, :]
    correct_counts = confusion.diagonal(dim1=-2, dim2=-1)
    predicted_counts, label_counts = confusion.sum(-2), confusion.sum(-1)
    rates = group_confusions.sum(-2) / group_confusions.sum((-2, -1))[..., None]
    recalls = group_confusions.diagonal(dim1=-2, dim2=-1) / group_confusions.sum(-1)
    node_count, is_binary = truth.labels.shape[-1], truth.classes == 2

    delta_sp, recall_gaps = _compute_max_gap(rates).mean(-1), _compute_max_gap(recalls)
    delta_eo = recall_gaps.nan_to_num().mean(-1) if protocol == "paper" else recall_gaps.nanmean(-1)
    metrics = {
        "accuracy": correct_counts.sum(-1) / node_count,
        "balanced_accuracy": (correct_counts / label_counts).nanmean(-1),
        "delta_sp": delta_sp,
        "delta_eo": delta_eo.masked_fill(delta_sp.isnan(), torch.nan),
        "delta_eo_pos": recall_gaps[..., 1] if is_binary else torch.full_like(delta_sp, torch.nan),
    }
    if is_binary and with_auc:
        metrics["auc"] = compute_auc(logits[..., 1] - logits[..., 0], truth.labels == 1)
    if is_binary:
        metrics["f1_pos"] = 2 * correct_counts[..., 1] / (predicted_counts + label_counts)[..., 1]
    if is_binary and truth.group_count == 2:
        metrics["signed_sp"] = rates[..., 0, 1] - rates[..., 1, 1]
        metrics["signed_eo_pos"] = recalls[..., 0, 1] - recalls[..., 1, 1]
    for label in range(truth.classes):
        metrics[f"predicted_share_{label}"] = predicted_counts[..., label] / node_count
    return metrics


def is_constant(logits: Tensor) -> Tensor:
    """Return whether `logits`, of shape (..., nodes, classes), predict one class for all nodes."""
    predictions = logits.max(-1).indices
    return (predictions == predictions[..., :1]).all(-1)


def evaluate_logits(
    logits: Tensor, truth: GroundTruth, protocol: Protocol
) -> tuple[dict[str, float], dict[str, str]]:
    """Evaluate one predictor's `logits`, of shape (nodes, classes).

    Returns:
        The metrics, and a note for each metric that is undefined or omits a group.
    """
    metrics = compute_node_metrics(logits, truth, protocol)
    node_counts = _count_confusions(truth.labels, truth)[1:].sum(-1)
    empty_group_reasons = [
        f"group {group} has no node" for (group,) in (node_counts.sum(1) == 0).nonzero().tolist()
    ]
    missing_classes = [
        (label, f"group {group} has no node of class {label}")
        for group, label in (node_counts == 0).nonzero().tolist()
        if node_counts[group].any()
    ]
    positive_class_reasons = empty_group_reasons + [
        reason for label, reason in missing_classes if label == 1
    ]
    reasons = {
        "delta_sp": empty_group_reasons,
        "signed_sp": empty_group_reasons,
        "delta_eo": empty_group_reasons + [reason for _, reason in missing_classes],
        "delta_eo_pos": positive_class_reasons
        if truth.classes == 2
        else ["it needs exactly two classes"],
        "signed_eo_pos": positive_class_reasons,
    }
    notes = {}
    for name, value in metrics.items():
        reason = "; ".join(reasons.get(name, ()))
        if value.isnan():
            default_reason = _UNDEFINED_REASONS.get(name, "there are fewer than two groups")
            notes[name] = f"undefined: {reason or default_reason}"
        elif reason:
            notes[name] = f"partial: {reason}"
    return {name: float(value) for name, value in metrics.items()}, notes


def _count_confusions(predictions: Tensor, truth: GroundTruth) -> Tensor:
    """Return node counts indexed by (..., 1 + group, label, prediction). Group -1 has index 0."""
    shape = (truth.group_count + 1, truth.classes, truth.classes)
    indices = ((truth.groups + 1) * truth.classes + truth.labels) * truth.classes + predictions
    counts = indices.new_zeros((*indices.shape[:-1], shape[0] * truth.classes**2))
    counts.scatter_add_(-1, indices, indices.new_ones(()).expand_as(indices))
    return counts.unflatten(-1, shape).double()


def _compute_max_gap(rates: Tensor) -> Tensor:
    """Reduce (..., groups, classes) to the range of the defined rates; NaN with fewer than two."""
    if rates.shape[-2] < 2:
        return rates.sum(-2).fill_(torch.nan)
    gap = rates.nan_to_num(0.0).amax(-2) - rates.nan_to_num(1.0).amin(-2)
    return gap.masked_fill(rates.isfinite().sum(-2) < 2, torch.nan)
