"""Ranking metrics for binary labels."""

import torch
from torch import Tensor


def compute_auc(scores: Tensor, is_positive: Tensor) -> Tensor:
    """Return the area under the ROC curve. A tied pair counts 0.5.

    Args:
        scores: Shape (..., examples).
        is_positive: Boolean labels, broadcastable to `scores`.

    Returns:
        A float64 tensor of shape (...), NaN with a single class or a NaN score.
    """
    sorted_scores, order = scores.contiguous().sort(dim=-1)
    is_positive = is_positive.expand_as(scores).gather(-1, order)
    doubled_ranks = torch.searchsorted(sorted_scores, sorted_scores)
    doubled_ranks += torch.searchsorted(sorted_scores, sorted_scores, right=True)
    positive_count = is_positive.sum(-1)
    doubled_u_statistic = (doubled_ranks * is_positive).sum(-1) - positive_count**2
    pair_count = positive_count * (scores.shape[-1] - positive_count)
    area = doubled_u_statistic.double() / (2 * pair_count)
    return area.masked_fill(scores.isnan().any(-1), torch.nan)
