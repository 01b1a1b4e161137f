"""GLEM (Zhao et al.) for links: a GCN and the language model pseudo-label pairs for each other.

A round has two stages: `train_teacher` trains the GCN, and `train_student` the language model.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ray_fair.core.errors import RunError
from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.link.decoders.params import ConvolutionParams
from ray_fair.link.decoders.scoring import PairScorer
from ray_fair.link.decoders.training import DecoderRun, DecoderTraining, create_decoder
from ray_fair.link.lm.head import LinkHead
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.trainer import FineTuner, TuningObjective, TuningSchedule
from ray_fair.link.splits import LinkSplit, PairSampler, create_adjacency, get_link_split
from ray_fair.nn.backend import Backend

_DRAWS_PER_PAIR = 4


def draw_pool(split: LinkSplit, protocol: Protocol, seed: int, size_ratio: float) -> np.ndarray:
    """Return `size_ratio` distinct unlabeled pairs per labeled pair, with shape (pairs, 2).

    Up to half are the endpoints of two-step walks, and the rest are uniform. Only a very small,
    dense graph yields fewer pairs.
    """
    labeled_pairs, rng = (
        split.draw_pair_set(protocol, seed).endpoints,
        create_rng(seed, "glem", "pool"),
    )
    pool_size = max(round(size_ratio * len(labeled_pairs)), 1)
    draw_count = _DRAWS_PER_PAIR * pool_size + 1000
    excluded_pairs = np.concatenate([split.get_excluded_pairs(protocol), labeled_pairs])
    sampler = PairSampler(split.node_count, excluded_pairs)
    two_step_pairs = sampler.filter_pairs(_draw_two_step_walks(split, rng, draw_count))[
        : pool_size // 2
    ]
    uniform_pairs = rng.integers(split.node_count, size=(draw_count, 2))
    return sampler.filter_pairs(np.concatenate([two_step_pairs, uniform_pairs]))[:pool_size]


def _draw_two_step_walks(split: LinkSplit, rng: np.random.Generator, walk_count: int) -> np.ndarray:
    """Return the endpoints of `walk_count` walks, each from a uniformly drawn training edge."""
    adjacency = create_adjacency(split.train_edges, split.node_count)
    degrees, neighbors = np.diff(adjacency.indptr), adjacency.indices.astype(np.int64)
    first_steps = rng.integers(len(neighbors), size=walk_count)
    starts, middles = (
        np.arange(split.node_count).repeat(degrees)[first_steps],
        neighbors[first_steps],
    )
    second_steps = adjacency.indptr[middles] + rng.integers(degrees[middles])
    return np.column_stack([starts, neighbors[second_steps]])


def train_teacher(
    context: StageContext,
    *,
    data: StageOutput,
    start: StageOutput,
    params: ConvolutionParams,
    pool: float,
    alpha: float,
    number: int,
    protocol: Protocol,
    split_seed: int,
    seed: int,
) -> StageOutput:
    """Compute the `glem_teacher` stage of round `number`: the pool, and a GCN's logits on it.

    The GCN reads the embeddings of the `start` stage, and `alpha` is the weight of that stage's
    pseudo-labels in its loss. `pool` is the `size_ratio` of `draw_pool`.

    Raises:
        RunError: If the GCN diverges.
    """
    split, backend = get_link_split(data, split_seed), Backend(context.device)
    pool_pairs, embeddings = draw_pool(split, protocol, seed, pool), start.arrays["embeddings"]
    runs = [DecoderRun(embeddings, split, params, derive_seed(seed, "glem", number))]
    decoder = create_decoder("gcn", runs, backend)
    training = DecoderTraining(decoder, runs, data.arrays["sensitive"], protocol, backend)
    scorer = PairScorer([pool_pairs], training.graph.targets)
    head = LinkHead.from_arrays(start.arrays).to(backend.device)
    soft_labels = backend.to_tensor(
        expit(head.score_pairs(backend.to_tensor(embeddings), pool_pairs))
    )

    def add_distillation_loss(loss: Tensor, states: Tensor) -> Tensor:
        pool_logits = scorer.compute_logits(states)[0]
        distillation_loss = binary_cross_entropy_with_logits(pool_logits, soft_labels)
        return (1 - alpha) * loss + alpha * distillation_loss

    (result,) = training.fit(context, add_distillation_loss if alpha else None)
    if isinstance(result, RunError):
        raise result
    logits = scorer.compute_logits(training.compute_states())[0].cpu().numpy()
    metrics = {"val_auc": max(result.curves["val_auc"])}
    return StageOutput({"pool": pool_pairs, "logits": logits}, metrics)


def create_objective(
    predictor: LinkPredictor, pool_pairs: np.ndarray, teacher_logits: np.ndarray, alpha: float
) -> TuningObjective:
    """Return cross-entropy with weight `alpha` on `pool_pairs`, and 1 − `alpha` on the labels."""
    pairs = predictor.pairs
    example_types = np.repeat([0, 1], [len(pairs.endpoints), len(pool_pairs)])
    targets, weights = (
        torch.tensor(values, dtype=torch.float32, device=predictor.device)
        for values in (
            np.concatenate([pairs.is_linked, expit(teacher_logits)]),
            np.where(example_types, alpha, 1 - alpha),
        )
    )

    def compute_losses(logits: Tensor, batch: np.ndarray) -> Tensor:
        return binary_cross_entropy_with_logits(
            logits[:, 0], targets[batch], weights[batch], reduction="none"
        )

    return TuningObjective(
        examples=np.concatenate([pairs.endpoints, pool_pairs])[:, None],
        compute_losses=compute_losses,
        example_types=example_types,
    )


def train_student(
    context: StageContext,
    *,
    start: StageOutput,
    teacher: StageOutput,
    alpha: float,
    number: int,
    lr: float,
    epochs: int,
    **predictor_arguments: Any,
) -> StageOutput:
    """Compute the `glem` stage of round `number`: tune `start` on the labels of `teacher`."""
    predictor = LinkPredictor(context, f"glem {number}", **predictor_arguments)
    pool_pairs = teacher.arrays["pool"]
    schedule = TuningSchedule(lr=lr, epoch_count=epochs, validation_count=1, uses_dropout=True)
    objective = create_objective(predictor, pool_pairs, teacher.arrays["logits"], alpha)
    output = FineTuner(predictor, objective, schedule, start=start).fit()
    metrics = {
        "pseudo_labels": len(pool_pairs),
        "teacher_val_auc": teacher.metrics["val_auc"],
        "oracle_collapsed": start.metrics["oracle_collapsed"],
    }
    return replace(output, metrics={**output.metrics, **metrics})
