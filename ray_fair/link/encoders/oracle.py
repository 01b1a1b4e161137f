"""The oracle: a language model tuned to predict the training links (FairTAG, Eq. 7-8)."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.trainer import FineTuner, TuningObjective, TuningSchedule

_MIN_VALIDATION_AUC = 0.55


def create_objective(predictor: LinkPredictor) -> TuningObjective:
    """Return the cross-entropy on the labels of `predictor.pairs`."""
    labels = torch.tensor(predictor.pairs.is_linked, dtype=torch.float32, device=predictor.device)

    def compute_losses(logits: Tensor, batch: np.ndarray) -> Tensor:
        return binary_cross_entropy_with_logits(logits[:, 0], labels[batch], reduction="none")

    return TuningObjective(
        examples=predictor.pairs.endpoints[:, None], compute_losses=compute_losses
    )


def train_oracle(
    context: StageContext, *, lr: float, epochs: int, **predictor_arguments: Any
) -> StageOutput:
    """Compute the `oracle` stage, which keeps the epoch with the lowest validation loss.

    Raises:
        RunError: Under the `strict` protocol, if the validation AUC is near chance.
    """
    predictor = LinkPredictor(context, "oracle", **predictor_arguments)
    schedule = TuningSchedule(
        lr=lr,
        epoch_count=epochs,
        validation_count=epochs,
        uses_dropout=True,
        criterion=itemgetter("val_loss"),
    )
    output = FineTuner(predictor, create_objective(predictor), schedule).fit()
    auc = output.metrics["val_auc"]
    has_collapsed = auc < _MIN_VALIDATION_AUC
    if has_collapsed and predictor.protocol == "strict":
        raise RunError(
            f"The oracle collapsed: its validation AUC is {auc:.3f}, below {_MIN_VALIDATION_AUC}. "
            f"Change encoder.lr (now {lr:g}) or increase encoder.epochs (now {epochs})."
        )
    pair_counts = predictor.pairs.count_pair_types(predictor.sensitive)
    metrics = {**output.metrics, **pair_counts, "oracle_collapsed": float(has_collapsed)}
    return replace(output, metrics=metrics)
