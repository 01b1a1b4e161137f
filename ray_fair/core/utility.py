"""The shared rule that rejects uninformative predictors, among epochs and among configurations.

A predictor's *gain* is its validation balanced accuracy, rescaled so that every constant predictor
has 0 and a perfect one has 1. A predictor is *collapsed* if its gain is within sampling noise of 0.
A predictor is *qualified* if it is not collapsed and has most of the best candidate's gain.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

GAIN, MIN_GAIN = "val_gain", "val_min_gain"
"""The names of a run's gain, and of the gain that it must exceed, among its metrics."""
MIN_RELATIVE_GAIN = 0.75
"""The fraction of the best candidate's gain that a qualified candidate has."""
_GAIN_FLOOR = 0.05
_STANDARD_ERROR_COUNT = 2
_EPSILON = 1e-12


def compute_gain(balanced_accuracy: ArrayLike, class_counts: ArrayLike) -> np.ndarray:
    """Rescale `balanced_accuracy`, the mean recall of the classes with nonzero `class_counts`."""
    class_count = int(np.count_nonzero(class_counts))
    return (class_count * np.asarray(balanced_accuracy) - 1) / max(class_count - 1, 1)


def compute_min_gain(class_counts: ArrayLike, predicted_shares: ArrayLike) -> np.ndarray:
    """Return two standard errors of the gain of random predictions, and at least 0.05.

    The random predictor draws each class at its predicted or its true frequency, whichever has the
    higher variance. With the former alone, a single correct minority prediction would suffice.

    Args:
        class_counts: The number of validation examples of each class, shape (classes,).
        predicted_shares: The fraction predicted as each class, shape (..., classes).

    Returns:
        An array of shape (...).
    """
    is_present = np.asarray(class_counts) > 0
    counts = np.asarray(class_counts)[is_present]
    predicted, actual = np.asarray(predicted_shares)[..., is_present], counts / counts.sum()
    recall_variances = np.maximum(predicted * (1 - predicted), actual * (1 - actual)) / counts
    standard_error = np.sqrt(recall_variances.sum(-1)) / max(len(counts) - 1, 1)
    return np.maximum(_STANDARD_ERROR_COUNT * standard_error, _GAIN_FLOOR)


def compute_collapsed_mask(gains: ArrayLike, min_gains: ArrayLike) -> np.ndarray:
    """Return a mask of the `gains` that do not exceed `min_gains`. NaN is not collapsed."""
    return np.asarray(gains) <= np.asarray(min_gains) + _EPSILON


def compute_qualified_mask(gains: ArrayLike, is_excluded: ArrayLike = False) -> np.ndarray:
    """Return a mask of the candidates with `MIN_RELATIVE_GAIN` of the best candidate's gain.

    Args:
        gains: One per candidate. NaN, for a record that does not determine it, passes.
        is_excluded: A mask of the collapsed or failed candidates. They neither qualify nor count
            as the best.
    """
    values = np.asarray(gains, float)
    is_included = ~np.broadcast_to(np.asarray(is_excluded, bool), values.shape)
    best_gain = np.fmax.reduce(values[is_included], initial=0)
    return is_included & ~(values < MIN_RELATIVE_GAIN * best_gain - _EPSILON)


def is_collapsed(metrics: Mapping[str, float]) -> bool:
    """Return whether a run is collapsed. Without `MIN_GAIN` in `metrics`, the floor applies."""
    min_gain = np.fmax(metrics.get(MIN_GAIN, math.nan), _GAIN_FLOOR)
    return bool(compute_collapsed_mask(get_gain(metrics), min_gain))


def get_gain(metrics: Mapping[str, float]) -> float:
    """Return `metrics[GAIN]`, or derive it from the other validation metrics, or return NaN.

    A missing metric may be absent or NaN.
    """
    names = (GAIN, "val_accuracy", "val_auc", "val_f1_pos", "val_predicted_share_1")
    gain, accuracy, auc, f1, predicted_share = (metrics.get(name, math.nan) for name in names)
    if not math.isnan(gain):
        return gain
    if not math.isnan(accuracy + f1 + predicted_share):
        return _derive_binary_gain(accuracy, f1, predicted_share)
    # Half of a link run's validation pairs are linked, so its accuracy is its balanced accuracy.
    return float(2 * np.minimum(accuracy, auc) - 1)


def _derive_binary_gain(accuracy: float, f1: float, predicted_share: float) -> float:
    """Solve for the confusion matrix, as fractions of all nodes, and return TPR - FPR."""
    error_rate = 1 - accuracy
    true_positives = predicted_share if f1 == 1 else f1 * error_rate / (2 * (1 - f1))
    false_positives = predicted_share - true_positives
    positive_share = true_positives + error_rate - false_positives
    if not _EPSILON < positive_share < 1 - _EPSILON:
        return 0.0
    return true_positives / positive_share - false_positives / (1 - positive_share)
