"""Epoch selection and early stopping. Both read a run's validation history."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

type History = Mapping[str, np.ndarray]
"""For each metric, one value per epoch."""


class SelectionRule:
    """Selects the last epoch. Subclasses select by the history."""

    def select_epoch(self, history: History, epoch_count: int) -> tuple[int, dict[str, str]]:
        """Return the zero-based epoch, and notes on the selection."""
        return epoch_count - 1, {}

    def filter_candidates(self, history: History, epochs: np.ndarray) -> np.ndarray:
        """Return those of the ascending `epochs` that may be selected once `history` is longer.

        The trainer keeps their weights, and those of the currently selected epoch.
        """
        return epochs[:0]


@dataclass(frozen=True)
class BestMetric(SelectionRule):
    """Selects the first epoch with the best value of `metric`."""

    metric: str
    minimize: bool = False

    def get_scores(self, history: History) -> np.ndarray:
        """Return one score per epoch. Higher is better."""
        return -history[self.metric] if self.minimize else history[self.metric]

    def select_epoch(self, history: History, epoch_count: int) -> tuple[int, dict[str, str]]:
        return int(self.get_scores(history).argmax()), {}


@dataclass(frozen=True)
class EarlyStopping:
    """Stops at the first zero-based epoch above `min_epochs` that is `patience` past the best."""

    monitor: BestMetric
    patience: int
    min_epochs: int

    def count_epochs(self, history: History) -> int:
        """Return the run's epoch count if no epoch after `history` improves on it."""
        scores = self.monitor.get_scores(history) if history else np.zeros(1)
        best_scores = np.maximum.accumulate(scores)
        improved_epochs = np.flatnonzero(np.diff(best_scores, prepend=-np.inf) > 0)
        stop_epochs = np.maximum(improved_epochs + self.patience, self.min_epochs + 1)
        is_reached = stop_epochs < np.append(improved_epochs[1:], np.inf)
        return int(stop_epochs[is_reached][0]) + 1
