"""Detects label leakage: a single feature that predicts the label almost without error."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ray_fair.core.seeds import create_rng
from ray_fair.data.dataset import UNKNOWN, Dataset

_MIN_LEAK_ACCURACY = 0.97
_SAMPLE_SIZE = 5_000
_MIN_SAMPLES_PER_CLASS = 50
_MAX_CHECKED_CLASS_COUNT = 12
_SMALL_CLASS_SIZE = 10
"""A class with fewer nodes, or with fewer outside it, counts only if it is separated perfectly."""
_MAX_CHANCE_PROBABILITY = 1e-4
_MAX_REPORTED_LEAK_COUNT = 12


class LabelLeak(NamedTuple):
    name: str
    """The table column, or else the feature's index."""
    balanced_accuracy: float


def find_label_leaks(dataset: Dataset) -> list[LabelLeak]:
    """Return the features that separate a class from the others by a threshold or by their values.

    The one-hot features of a table column are tested together.
    """
    nodes = _sample_labelled_nodes(dataset.labels)
    classes, labels, class_sizes = np.unique(
        dataset.labels[nodes], return_inverse=True, return_counts=True
    )
    minority_sizes = np.minimum(class_sizes, len(nodes) - class_sizes)
    min_ordering_count = dataset.features.shape[1] / _MAX_CHANCE_PROBABILITY
    checked_classes = [
        label
        for label in np.argsort(-class_sizes, kind="stable")[:_MAX_CHECKED_CLASS_COUNT]
        if minority_sizes[label] >= _SMALL_CLASS_SIZE
        or math.comb(len(nodes), minority_sizes[label]) >= min_ordering_count
    ]
    if len(classes) < 2 or not checked_classes:
        return []
    thresholds = np.where(
        minority_sizes[checked_classes] >= _SMALL_CLASS_SIZE, _MIN_LEAK_ACCURACY, 1.0
    )
    memberships = [labels == label for label in checked_classes]
    names = getattr(dataset, "source_columns", None) or range(dataset.features.shape[1])
    min_nonzero_count = minority_sizes[checked_classes].min() / 2
    leaks = []
    for name, values in _iterate_columns(dataset.features[nodes], names):
        # A feature that is zero almost everywhere cannot mark a class, or its complement.
        if np.count_nonzero(values) >= min_nonzero_count:
            accuracies = _compute_balanced_accuracies(values, memberships)
            if (accuracies >= thresholds).any():
                leaks.append(LabelLeak(name, float(accuracies.max())))
    return leaks


def format_leaks(leaks: Sequence[LabelLeak], noun: str) -> str:
    """List `leaks` for a message, each introduced by `noun`, such as "column"."""
    return "; ".join(
        f"{noun} {leak.name}, with a balanced accuracy of {leak.balanced_accuracy:.1%} on its own"
        for leak in leaks[:_MAX_REPORTED_LEAK_COUNT]
    )


def _sample_labelled_nodes(labels: np.ndarray) -> np.ndarray:
    """Draw a stratified sample, so that a rare class keeps its nodes."""
    nodes = create_rng(0, "describe").permutation(np.flatnonzero(labels != UNKNOWN))
    if len(nodes) <= _SAMPLE_SIZE:
        return nodes
    nodes = nodes[np.argsort(labels[nodes], kind="stable")]
    class_sizes = np.bincount(labels[nodes])
    ranks = np.arange(len(nodes)) - (np.cumsum(class_sizes) - class_sizes)[labels[nodes]]
    return nodes[ranks < max(_MIN_SAMPLES_PER_CLASS, _SAMPLE_SIZE // len(class_sizes))]


def _iterate_columns(
    features: np.ndarray | sparse.csr_array, names: Sequence[str] | range
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (name, values). Adjacent one-hot features of one name become category codes."""
    if not isinstance(features, np.ndarray):
        columns = sparse.csc_array(features)
        for index, name in enumerate(names):
            entries = slice(columns.indptr[index], columns.indptr[index + 1])
            values = np.zeros(columns.shape[0], dtype=columns.dtype)
            values[columns.indices[entries]] = columns.data[entries]
            yield str(name), values
        return
    for name, group in groupby(range(len(names)), key=names.__getitem__):
        indices = list(group)
        if len(indices) == 1:
            yield str(name), features[:, indices[0]]
        else:
            is_set = features[:, indices] > 0
            yield str(name), np.where(is_set.any(axis=1), is_set.argmax(axis=1) + 1, 0)


def _compute_balanced_accuracies(
    values: np.ndarray, memberships: Sequence[np.ndarray]
) -> np.ndarray:
    """Return, per class, the better of the best threshold and a value-to-class lookup.

    Args:
        values: One feature, with shape [nodes].
        memberships: Per class, a mask of its nodes, with shape [nodes].
    """
    _, codes, value_counts = np.unique(values, return_inverse=True, return_counts=True)
    positive_counts = np.stack(
        [np.bincount(codes[mask], minlength=len(value_counts)) for mask in memberships]
    )
    negative_counts = value_counts - positive_counts
    positive_totals, negative_totals = positive_counts.sum(axis=1), negative_counts.sum(axis=1)

    threshold_tpr = positive_counts.cumsum(axis=1) / positive_totals[:, None]
    threshold_fpr = negative_counts.cumsum(axis=1) / negative_totals[:, None]
    threshold_gain = np.abs(threshold_tpr - threshold_fpr).max(axis=1)

    # Leave-one-out: a node is assigned to the class if the class is over-represented among the
    # other nodes with its value. A feature of unique values therefore scores 0.5.
    expected_counts = (positive_totals / len(values))[:, None] * (value_counts - 1)
    true_positives = positive_counts * (positive_counts - 1 > expected_counts)
    false_positives = negative_counts * (positive_counts > expected_counts)
    lookup_tpr = true_positives.sum(axis=1) / positive_totals
    lookup_fpr = false_positives.sum(axis=1) / negative_totals
    return 0.5 + np.maximum(threshold_gain, lookup_tpr - lookup_fpr) / 2
