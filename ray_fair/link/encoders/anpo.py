"""ANPO: preference optimization among the pairs of one anchor node (FairTAG, Eq. 14-17)."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, threshold

from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.trainer import FineTuner, TuningObjective, TuningSchedule, ValidationMetrics
from ray_fair.link.splits import LabeledPairs

_UTILITY_TOLERANCE = 0.01
"""The maximum decrease in validation AUC and accuracy of an eligible checkpoint."""
_ROUNDING_TOLERANCE = 1e-4


def find_triples(pairs: LabeledPairs, logits: np.ndarray, sensitive: np.ndarray) -> np.ndarray:
    """Return indices into `pairs` of shape (triples, 2): a preferred and a rejected pair.

    The two pairs of a triple share their anchor node. `logits` are the reference model's.
    """
    masks = pairs.get_type_masks(sensitive)
    positive = _match_pairs(
        pairs.endpoints, masks["positive_inter"], masks["positive_intra"], logits
    )
    negative = _match_pairs(
        pairs.endpoints, masks["negative_intra"], masks["negative_inter"], -logits
    )
    return np.concatenate([positive, negative])


def _match_pairs(
    endpoints: np.ndarray, is_candidate: np.ndarray, is_rejected: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Match each anchor's lowest-scored candidate pair with each of its rejected pairs."""
    candidates = np.flatnonzero(is_candidate).repeat(2)
    anchors, partners = endpoints[is_candidate].ravel(), endpoints[is_candidate][:, ::-1].ravel()
    order = np.lexsort((partners, scores[candidates], anchors))
    distinct_anchors, first_indices = np.unique(anchors[order], return_index=True)
    preferred = np.full(endpoints.max() + 1, -1)
    preferred[distinct_anchors] = candidates[order[first_indices]]
    rejected = np.flatnonzero(is_rejected).repeat(2)
    triples = np.column_stack([preferred[endpoints[is_rejected].ravel()], rejected])
    return triples[triples[:, 0] >= 0]


def compute_preference_losses(
    logits: Tensor, reference_logits: Tensor, is_linked: Tensor, beta: float, penalty: float
) -> Tensor:
    """Return one loss per triple.

    Args:
        logits: Shape (triples, 2): the preferred pair, then the rejected pair.
        reference_logits: The reference model's logits of the same pairs.
        is_linked: Shape (triples,): whether a triple consists of edges.
        beta: The paper's β.
        penalty: The paper's λ.
    """
    # With its sign flipped, the loss of a negative triple has the form of a positive one.
    sign = torch.where(is_linked, 1.0, -1.0)[:, None]
    preferred, rejected = (sign * (logsigmoid(logits) - logsigmoid(reference_logits))).unbind(1)
    # At step 0 every log-ratio is rounding error, whose sign must not activate the penalty.
    violation = threshold(-preferred, _ROUNDING_TOLERANCE, 0.0)
    return -logsigmoid(beta * (preferred - rejected - penalty * violation))


def create_objective(
    predictor: LinkPredictor, reference_logits: np.ndarray, beta: float, penalty: float
) -> TuningObjective:
    """Return ANPO's objective, from the reference model's logits of `predictor.pairs`."""
    triples = find_triples(predictor.pairs, reference_logits, predictor.sensitive)
    labels = predictor.pairs.is_linked[triples[:, 0]]
    reference = torch.tensor(reference_logits[triples], device=predictor.device)
    is_linked = torch.tensor(labels, device=predictor.device)

    def compute_losses(logits: Tensor, batch: np.ndarray) -> Tensor:
        return compute_preference_losses(logits, reference[batch], is_linked[batch], beta, penalty)

    return TuningObjective(
        examples=predictor.pairs.endpoints[triples],
        compute_losses=compute_losses,
        example_types=labels.astype(int),
    )


def _score_checkpoint(reference: ValidationMetrics, metrics: ValidationMetrics) -> float:
    """Return `val_dp_m`, or infinity if it is undefined or utility is too far below `reference`."""
    is_eligible = all(
        metrics[name] >= reference[name] - _UTILITY_TOLERANCE
        for name in ("val_auc", "val_accuracy")
    )
    return metrics["val_dp_m"] if is_eligible and not math.isnan(metrics["val_dp_m"]) else math.inf


def train_anpo(
    context: StageContext,
    *,
    reference: StageOutput,
    beta: float,
    penalty: float,
    lr: float,
    epochs: int,
    evals: int,
    **predictor_arguments: Any,
) -> StageOutput:
    """Compute the `anpo` stage: tune the `reference` model, validating it `evals` times."""
    predictor = LinkPredictor(context, "anpo", **predictor_arguments)
    is_strict = predictor.protocol == "strict"
    schedule = TuningSchedule(
        lr=lr,
        epoch_count=epochs,
        validation_count=evals,
        uses_dropout=False,
        criterion=partial(_score_checkpoint, dict(reference.metrics)) if is_strict else None,
    )
    objective = create_objective(predictor, reference.arrays["logits"], beta, penalty)
    output = FineTuner(predictor, objective, schedule, start=reference).fit()
    metrics = {
        "triples": len(objective.examples),
        "oracle_collapsed": reference.metrics["oracle_collapsed"],
    }
    return replace(output, metrics={**output.metrics, **metrics})
