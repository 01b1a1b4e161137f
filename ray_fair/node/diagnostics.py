"""Diagnostic metrics of a node run: by degree and group, oversmoothing, and attack statistics."""

from functools import lru_cache

import numpy as np
from torch import Tensor

from ray_fair.core.objectives import get_group_metric_key
from ray_fair.core.registry import Protocol
from ray_fair.data.dataset import UNKNOWN
from ray_fair.metrics.node import compute_node_metrics, evaluate_logits
from ray_fair.node.graph import Edit, Features, Graph
from ray_fair.node.task import NodeSplit

_BIN_NAMES = ("low", "medium", "high")
_BINNED_METRICS = ("accuracy", "delta_sp", "delta_eo")


class DegreeBins:
    """The `test` nodes, split into tertiles by their degree in `clean`, including the self-loop."""

    def __init__(self, clean: Graph, test: NodeSplit) -> None:
        degrees = 1 + np.bincount(clean.edges.ravel(), minlength=len(clean))[test.nodes]
        self._upper_bounds = np.percentile(degrees, [33, 67], method="lower")
        bins = np.searchsorted(self._upper_bounds, degrees)
        self._row_indices: dict[str, np.ndarray] = {
            name: np.flatnonzero(bins == index) for index, name in enumerate(_BIN_NAMES)
        }
        self._truths = {
            name: test.truth.select_rows(rows) for name, rows in self._row_indices.items()
        }

    def compute_metrics(
        self, logits: Tensor, protocol: Protocol
    ) -> tuple[dict[str, float], dict[str, str]]:
        """Compute each bin's metrics from the test `logits`, which have shape (nodes, classes).

        Returns:
            The metrics, and for each undefined or partial one a note with the reason.
        """
        low, medium = self._upper_bounds.tolist()
        metrics = {"degree_edge_low": float(low), "degree_edge_medium": float(medium)}
        notes: dict[str, str] = {}
        for name, rows in self._row_indices.items():
            values = dict.fromkeys(_BINNED_METRICS, np.nan)
            reasons = dict.fromkeys(_BINNED_METRICS, "undefined: the bin has no node")
            if len(rows):
                values, reasons = evaluate_logits(logits[rows], self._truths[name], protocol)
            for metric in _BINNED_METRICS:
                key = f"test_{metric}_{name}_degree"
                metrics[key] = values[metric]
                if metric in reasons:
                    notes[key] = reasons[metric]
            metrics[f"test_nodes_{name}_degree"] = float(len(rows))
        return metrics, notes


def compute_group_metrics(logits: Tensor, test: NodeSplit, protocol: Protocol) -> dict[str, float]:
    """Return each group's test accuracy and, for two classes, its positive prediction rate.

    `logits` has shape (test nodes, classes). A group without test nodes is omitted.
    """
    metrics = {}
    for group in range(test.truth.group_count):
        rows: np.ndarray = np.flatnonzero((test.truth.groups == group).cpu())
        if len(rows):
            values = compute_node_metrics(logits[rows], test.truth.select_rows(rows), protocol)
            metrics[get_group_metric_key("test_accuracy", group)] = float(values["accuracy"])
            if test.truth.classes == 2:
                metrics[get_group_metric_key("test_positive_rate", group)] = float(
                    values["predicted_share_1"]
                )
    return metrics


def compute_oversmoothing_metrics(hidden: Tensor) -> dict[str, float]:
    """Return the oversmoothing metrics of the activations `hidden` (test nodes, channels)."""
    return {
        "test_spread_across_channels": float(hidden.std(1, correction=0).mean()),
        "test_spread_across_nodes": float(hidden.std(0, correction=0).mean()),
    }


@lru_cache(maxsize=2)
def compute_homophily(graph: Graph) -> np.ndarray:
    """Return, for each original node, the fraction of its neighbours that are in its group.

    Edges with an endpoint of unknown group are ignored, and a node with no other edge gets NaN. An
    injected node has its group in `graph.serves`. The result is cached and must not be modified.
    """
    original_count = len(graph) - len(graph.serves)
    groups = np.concatenate([graph.sensitive[:original_count], graph.serves])
    source_groups, target_groups = groups[graph.edges].T
    is_known = (source_groups != UNKNOWN) & (target_groups != UNKNOWN)
    same_group_counts, degrees = (
        np.bincount(graph.edges[mask].ravel(), minlength=len(graph))[:original_count]
        for mask in (is_known & (source_groups == target_groups), is_known)
    )
    return np.where(degrees > 0, same_group_counts / np.maximum(degrees, 1), np.nan)


def compute_attack_metrics(clean: Graph, edit: Edit | None, test: NodeSplit) -> dict[str, float]:
    """Return the homophily before and after `edit`, and statistics of the nodes that it modifies.

    Args:
        clean: The graph before the attack.
        edit: The attack's perturbation, or None if there is no attack.
        test: The test nodes.
    """
    homophily_before = compute_homophily(clean)
    homophily_after = (
        homophily_before if edit is None else compute_homophily(clean.apply_edit(edit))
    )
    metrics = {
        "homophily_before": _compute_nanmean(homophily_before),
        "homophily_after": _compute_nanmean(homophily_after),
    }
    if edit is None:
        return metrics
    endpoints = np.union1d(edit.added, edit.removed)
    targets = endpoints[endpoints < len(clean)]
    metrics |= {
        "target_homophily_before": _compute_nanmean(homophily_before[targets]),
        "target_homophily_after": _compute_nanmean(homophily_after[targets]),
        "attack_targets": float(len(targets)),
        "attack_targets_in_test": float(np.isin(targets, test.nodes).sum()),
    }
    if len(edit.serves):
        metrics["attack_feature_distance"] = _compute_relative_distance(
            edit.features, clean.features
        )
    return metrics


def _compute_nanmean(values: np.ndarray) -> float:
    """Return `np.nanmean(values)`, without its warning if all values are NaN."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan


def _compute_relative_distance(rows: np.ndarray, features: Features) -> float:
    """Return the RMS distance of `rows` from the mean of `features`, over that of `features`."""
    center = features.mean(0, dtype=np.float64)
    if isinstance(features, np.ndarray):
        sum_of_squares = np.einsum("ij,ij->", features, features, dtype=np.float64)
    else:
        sum_of_squares = np.square(features.data, dtype=np.float64).sum()
    variance = sum_of_squares / features.shape[0] - center @ center
    mean_squared_distance = np.square(rows - center).sum(1).mean()
    return float(np.sqrt(mean_squared_distance / variance)) if variance > 0 else np.nan
