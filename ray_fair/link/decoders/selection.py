"""The values of `decoder.selection`: the epoch selection rules of link decoders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ray_fair.link.decoders.params import TrainingParams
from ray_fair.metrics.ranking import compute_auc
from ray_fair.nn.backend import Backend
from ray_fair.training.selection import BestMetric, History, SelectionRule
from ray_fair.training.trainer import Validation

_RULES = {
    "auc": BestMetric("auc"),
    "loss": BestMetric("loss", minimize=True),
    "last": SelectionRule(),
}


@dataclass(frozen=True)
class _TrainedEpochRule(SelectionRule):
    """Applies `rule` to a history without its entry 0, which is that of the initial weights."""

    rule: SelectionRule

    def select_epoch(self, history: History, epoch_count: int) -> tuple[int, dict[str, str]]:
        if epoch_count == 1:
            return 0, {}
        trained_history = {name: values[1:] for name, values in history.items()}
        epoch, notes = self.rule.select_epoch(trained_history, epoch_count - 1)
        return epoch + 1, notes

    def filter_candidates(self, history: History, epochs: np.ndarray) -> np.ndarray:
        """Return the last of `epochs`, which the `paper` protocol reports."""
        return epochs[-1:]


def create_validation(
    labels: np.ndarray, runs: Sequence[TrainingParams], backend: Backend
) -> Validation:
    """Return the validation of a batch, from boolean `labels` of shape (runs, pairs)."""
    is_linked = torch.tensor(labels, device=backend.device)

    def compute_metrics(logits: Tensor) -> dict[str, Tensor]:
        metrics = {"auc": compute_auc(logits, is_linked)}
        if any(run.selection == "loss" for run in runs):
            metrics["loss"] = -logsigmoid(torch.where(is_linked, logits, -logits)).mean(-1)
        return metrics

    return Validation(compute_metrics, [_TrainedEpochRule(_RULES[run.selection]) for run in runs])
