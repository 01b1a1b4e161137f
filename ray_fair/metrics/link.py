"""Link prediction: accuracy, AUC, the dyadic gaps of Spinelli et al., and embedding distances."""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.special import expit, logit

from ray_fair.core.registry import Protocol
from ray_fair.metrics.ranking import compute_auc

PAPER_THRESHOLDS = logit(np.array([0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75]))
"""The candidate thresholds of the authors' code, as logits."""


def compute_link_auc(logits: np.ndarray, is_linked: np.ndarray) -> float:
    """Return the AUC of `logits` for the boolean labels `is_linked`, both of shape (pairs,)."""
    return compute_auc(torch.tensor(logits), torch.tensor(is_linked)).item()


def select_threshold(logits: np.ndarray, is_linked: np.ndarray, protocol: Protocol) -> float:
    """Return the lowest threshold with the highest accuracy.

    The candidates are the values of `logits`, or `PAPER_THRESHOLDS` under the `paper` protocol.
    """
    candidates = PAPER_THRESHOLDS if protocol == "paper" else np.unique(logits)
    false_negatives = np.searchsorted(np.sort(logits[is_linked]), candidates)
    true_negatives = np.searchsorted(np.sort(logits[~is_linked]), candidates)
    return float(candidates[np.argmax(true_negatives - false_negatives)])


def compute_link_metrics(
    logits: np.ndarray,
    is_linked: np.ndarray,
    endpoint_groups: np.ndarray,
    threshold: float,
    protocol: Protocol,
) -> tuple[dict[str, float], dict[str, str]]:
    """Evaluate the predictions for one set of node pairs.

    Args:
        logits: Shape (pairs,).
        is_linked: Boolean labels, shape (pairs,).
        endpoint_groups: Shape (pairs, 2). A pair with a negative group is excluded from the gaps.
        threshold: The lowest logit that predicts a link.
        protocol: An undefined rate counts as 0 under `paper`, and is skipped under `strict`.

    Returns:
        The metrics, and a note for each metric that is undefined or omits a group.
    """
    predictions = logits.astype(np.float64) >= threshold
    metrics = {
        "auc": compute_link_auc(logits, is_linked),
        "accuracy": float(np.mean(predictions == is_linked)),
        "threshold": float(expit(threshold)),
        "positive_rate": float(predictions.mean()),
    }
    notes = {"auc": "the pairs are all of one class"} if math.isnan(metrics["auc"]) else {}

    is_known = endpoint_groups.min(axis=1) >= 0
    groups, confusion_indices = endpoint_groups[is_known], (2 * is_linked + predictions)[is_known]
    subgroups = groups.min(axis=1) * (groups.max(initial=0) + 1) + groups.max(axis=1)
    confusions = {
        "m": _count_confusions(groups[:, 0] == groups[:, 1], confusion_indices),
        "g": _count_confusions(groups.ravel(), confusion_indices.repeat(2)),
        "s": _count_confusions(subgroups, confusion_indices),
    }
    for grouping, counts in confusions.items():
        dp_name, eo_name = f"dp_{grouping}", f"eo_{grouping}"
        metrics[dp_name] = _compute_rate_gap(counts.sum(axis=1))
        label_gaps = [_compute_rate_gap(counts[:, label], protocol == "paper") for label in (0, 1)]
        metrics[eo_name] = float(np.max(label_gaps))
        if len(counts) < 2:
            notes[dp_name] = notes[eo_name] = "the pairs fall into fewer than two groups"
        elif incomplete_count := int((counts.sum(axis=2) == 0).any(axis=1).sum()):
            handling = "counts as 0" if protocol == "paper" else "is left out"
            notes[eo_name] = (
                f"{incomplete_count} of {len(counts)} groups have no linked or no unlinked pair; "
                f"the missing rate {handling}"
            )
    metrics["dp_m_labels"] = _compute_rate_gap(confusions["m"].sum(axis=2))
    if math.isnan(metrics["dp_m_labels"]):
        notes["dp_m_labels"] = notes["dp_m"]
    metrics["smallest_cell"] = float(min(confusions["s"].sum(axis=2).ravel(), default=0))
    return metrics, notes


def compute_embedding_distances(
    embeddings: np.ndarray | sparse.csr_array, sensitive: np.ndarray
) -> tuple[dict[str, float], dict[str, str]]:
    """Compute the mean squared distance over all intra-group and all inter-group node pairs.

    Args:
        embeddings: Shape (nodes, channels).
        sensitive: Each node's group, shape (nodes,). Nodes with a negative group are excluded.

    Returns:
        The metrics, and a note for each one that is undefined.
    """
    membership, rows = _build_membership_matrix(sensitive), embeddings.astype(np.float64)
    if isinstance(rows, np.ndarray):
        # Translation preserves distances, and makes equal rows cancel exactly.
        rows -= rows[0].copy()
        sums, squares = membership @ rows, membership @ np.einsum("ij,ij->i", rows, rows)
    else:
        sums, squares = membership @ rows, membership @ (rows * rows).sum(axis=1)
    group_sizes = membership.sum(axis=1)
    # Over the ordered pairs of n rows, squared distances add up to 2 (n Σ|x|² − |Σx|²).
    intra_sum = group_sizes @ squares - (sums * sums).sum()
    inter_sum = group_sizes.sum() * squares.sum() - np.square(sums.sum(axis=0)).sum() - intra_sum
    totals = {
        "intra": (intra_sum, group_sizes @ (group_sizes - 1)),
        "inter": (inter_sum, group_sizes @ (group_sizes.sum() - group_sizes)),
    }
    metrics, notes = {}, {}
    for kind, (total, pair_count) in totals.items():
        name = f"{kind}_distance"
        metrics[name] = float(2 * max(total, 0) / pair_count) if pair_count else math.nan
        if not pair_count:
            notes[name] = f"there is no {kind} pair of nodes"
    metrics["distance_ratio"] = metrics["intra_distance"] / (metrics["inter_distance"] or math.nan)
    if math.isnan(metrics["distance_ratio"]):
        notes["distance_ratio"] = "a distance is undefined, or all embeddings are equal"
    return metrics, notes


def _build_membership_matrix(sensitive: np.ndarray) -> sparse.csr_array:
    """Return a 0/1 matrix of shape (groups, nodes). A node of unknown group has a zero column."""
    nodes = np.flatnonzero(sensitive >= 0)
    shape = (sensitive.max(initial=0) + 1, len(sensitive))
    return sparse.csr_array((np.ones(len(nodes)), (sensitive[nodes], nodes)), shape=shape)


def _count_confusions(groups: np.ndarray, confusion_indices: np.ndarray) -> np.ndarray:
    """Return pair counts indexed by (group, label, prediction), for the non-empty groups."""
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    return np.bincount(
        4 * group_indices + confusion_indices, minlength=4 * len(distinct_groups)
    ).reshape(-1, 2, 2)


def _compute_rate_gap(counts: np.ndarray, empty_is_zero: bool = False) -> float:
    """Return the range of the positive rates, from negative and positive `counts` per group."""
    totals = counts.sum(axis=1)
    rates = counts[:, 1] / np.maximum(totals, 1)
    rates = rates if empty_is_zero else rates[totals > 0]
    return float(np.ptp(rates)) if len(rates) > 1 else math.nan
