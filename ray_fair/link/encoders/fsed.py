"""FSED and the reference model (FairTAG, Eq. 9-12).

A pair with a large oracle error is likely to keep its label. The other pairs are distilled.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import logsigmoid

from ray_fair.core.seeds import create_rng
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.link.encoders.oracle import create_objective as create_label_objective
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.trainer import FineTuner, TuningObjective, TuningSchedule


def compute_keep_probabilities(errors: np.ndarray, gamma: float) -> np.ndarray:
    """Map `errors` linearly to [`gamma`, 1]."""
    error_range = np.ptp(errors)
    scaled = (errors - errors.min()) / error_range if error_range else np.zeros_like(errors)
    return gamma + (1 - gamma) * scaled


def select_pairs(
    oracle_logits: np.ndarray, is_linked: np.ndarray, gamma: float, seed: int
) -> np.ndarray:
    """Return a mask of the pairs that keep their label.

    For one `seed`, a larger `gamma` only adds pairs.
    """
    errors = np.abs(expit(oracle_logits.astype(np.float64)) - is_linked)
    return create_rng(seed, "fsed").random(len(errors)) < compute_keep_probabilities(errors, gamma)


def compute_kl_divergence(logits: Tensor, oracle_logits: Tensor) -> Tensor:
    """Return KL(model ‖ oracle) between two Bernoulli distributions, elementwise."""
    # The log-ratios of the two outcomes differ by the difference of the logits.
    negative_log_ratio = logsigmoid(-logits) - logsigmoid(-oracle_logits)
    return negative_log_ratio + logits.sigmoid() * (logits - oracle_logits)


def create_objective(
    predictor: LinkPredictor, oracle_logits: np.ndarray, is_selected: np.ndarray
) -> TuningObjective:
    """Return cross-entropy where `is_selected`, and the KL divergence to the oracle elsewhere."""
    label_objective = create_label_objective(predictor)
    teacher_logits = torch.tensor(oracle_logits, device=predictor.device)
    keeps_label = torch.tensor(is_selected, device=predictor.device)

    def compute_losses(logits: Tensor, batch: np.ndarray) -> Tensor:
        distillation_losses = compute_kl_divergence(logits[:, 0], teacher_logits[batch])
        label_losses = label_objective.compute_losses(logits, batch)
        return torch.where(keeps_label[batch], label_losses, distillation_losses)

    return replace(label_objective, compute_losses=compute_losses)


def train_reference(
    context: StageContext,
    *,
    oracle: StageOutput,
    gamma: float,
    lr: float,
    epochs: int,
    **predictor_arguments: Any,
) -> StageOutput:
    """Compute the `reference` stage: tune the pretrained model on FSED's objective."""
    predictor = LinkPredictor(context, "reference", **predictor_arguments)
    pairs, oracle_logits = predictor.pairs, oracle.arrays["logits"]
    is_selected = select_pairs(oracle_logits, pairs.is_linked, gamma, predictor_arguments["seed"])
    metrics = {"kept_share": float(is_selected.mean())}
    for name, mask in pairs.get_type_masks(predictor.sensitive).items():
        metrics |= {f"pairs_{name}": int(mask.sum()), f"kept_{name}": int(is_selected[mask].sum())}
    metrics["oracle_collapsed"] = oracle.metrics["oracle_collapsed"]

    schedule = TuningSchedule(lr=lr, epoch_count=epochs, validation_count=1, uses_dropout=True)
    objective = create_objective(predictor, oracle_logits, is_selected)
    output = FineTuner(predictor, objective, schedule).fit()
    return replace(output, metrics={**output.metrics, **metrics})
