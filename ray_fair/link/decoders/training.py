"""Trains a batch of decoders on frozen embeddings (FairTAG, Eq. 18-19)."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ray_fair.core.errors import RunError
from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import StageContext
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.link.decoders.edge_sampling import EdgeSample, create_edge_sampler
from ray_fair.link.decoders.graph import EmbeddingMatrix, TrainingGraph
from ray_fair.link.decoders.model import EpochFeatures, LinkDecoder
from ray_fair.link.decoders.negative_sampling import NegativeSampler
from ray_fair.link.decoders.params import TrainingParams
from ray_fair.link.decoders.scoring import DecoderResult, HeldOutLogits, PairScorer
from ray_fair.link.decoders.selection import create_validation
from ray_fair.link.splits import LinkSplit
from ray_fair.nn.backend import Backend
from ray_fair.nn.module import stack_modules
from ray_fair.nn.pattern import SparsityPattern
from ray_fair.nn.random import RunGenerators, fork_seeded_rng
from ray_fair.nn.sparse import map_distinct
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import TRAIN_LOSS, Trainer

type LossAdjustment = Callable[[Tensor, Tensor], Tensor]
"""Maps each run's loss, and the states of the training pass, to the loss to minimize."""


@dataclass(frozen=True, eq=False)
class DecoderRun:
    """The inputs of one run of a decoder."""

    features: EmbeddingMatrix
    """The frozen embeddings, with shape (nodes, channels)."""
    split: LinkSplit
    params: TrainingParams
    seed: int


def create_generators(runs: Sequence[DecoderRun], purpose: str, backend: Backend) -> RunGenerators:
    """Return one generator per run, seeded from the run's seed and `purpose`."""
    return RunGenerators([derive_seed(run.seed, "decoder", purpose) for run in runs], backend)


def create_decoder(name: str, runs: Sequence[DecoderRun], backend: Backend) -> LinkDecoder:
    """Return one initialized `name` decoder per run, stacked into a single module.

    The decoder's constructor receives those of a run's parameters that its signature names.
    """
    decoder_class, decoders = DECODERS[name].load_entry(), []
    parameter_names = set(inspect.signature(decoder_class).parameters)
    for run in runs:
        with fork_seeded_rng(
            derive_seed(run.seed, "decoder", "initialisation"), torch.device("cpu")
        ):
            keywords = run.params.model_dump(include=parameter_names)
            decoders.append(decoder_class(run.features.shape[1], **keywords))
    return stack_modules(decoders, create_generators(runs, "noise", backend))


def compute_link_loss(states: Tensor, sample: EdgeSample, negatives: SparsityPattern) -> Tensor:
    """Return each run's mean cross-entropy over the sampled edge directions and `negatives`."""
    positive_logits, negative_logits = (
        pairs.compute_dot_products(states, states).view(len(states), -1)
        for pairs in (sample.graph.unmasked.undirected_edges, negatives)
    )
    weights = sample.positive_weights
    total = (logsigmoid(positive_logits) * weights).sum(1) + logsigmoid(-negative_logits).sum(1)
    return -total / (weights.sum(1) + negative_logits.shape[1])


class DecoderTraining:
    """Trains the decoders of several runs as one batch.

    Args:
        decoder: One decoder per run, stacked. `fit` loads each run's selected weights into it.
        runs: Runs on splits of one dataset, with equal shapes and step counts.
        sensitive: The group of each node, or −1 if it is unknown.
        protocol: Decides whether training negatives may be held-out pairs.
        backend: The device and floating-point type.
    """

    def __init__(
        self,
        decoder: LinkDecoder,
        runs: Sequence[DecoderRun],
        sensitive: np.ndarray,
        protocol: Protocol,
        backend: Backend,
    ) -> None:
        self.decoder, self.runs = decoder, runs
        splits = [run.split for run in runs]
        self.graph = TrainingGraph(splits, [run.features for run in runs], sensitive, backend)
        nodes, edge_count = self.graph.targets, len(splits[0].train_edges)
        self._edge_sampler = stack_modules(
            [create_edge_sampler(run.params, edge_count) for run in runs],
            create_generators(runs, "pairs", backend),
        )
        excluded = map_distinct(lambda split: split.get_excluded_pairs(protocol), splits)
        self._negative_sampler = NegativeSampler(excluded, nodes)
        self._negative_count = self._edge_sampler.negatives_per_edge * edge_count
        self._val = PairScorer([split.val.endpoints for split in splits], nodes)
        self._test = PairScorer([split.test.endpoints for split in splits], nodes)

    def fit(
        self,
        context: StageContext,
        adjust_loss: LossAdjustment | None = None,
        *,
        is_static: bool = True,
    ) -> list[DecoderResult | RunError]:
        """Train, and return each run's result, or a `RunError` if the run diverged.

        Args:
            context: Stores the checkpoints.
            adjust_loss: Replaces the link loss before the decoder's penalty is added.
            is_static: Whether every epoch runs the same operators, so that CUDA can replay it.
        """
        params = [run.params for run in self.runs]
        epoch_count = params[0].epochs
        trainer = Trainer(
            nn.ModuleList([self.decoder, self._edge_sampler]),
            [OptimizerSettings(run.lr, run.weight_decay) for run in params],
            context,
            is_static=is_static,
        )
        labels = np.stack([run.split.val.is_linked for run in self.runs])
        validation = create_validation(labels, params, self.graph.targets.backend)
        # An iteration validates the previous step's weights, so the last step needs one more.
        results = trainer.fit(
            lambda: self._train_epoch(trainer, adjust_loss), epoch_count + 1, validation
        )
        finite_results = [
            (run, result) for run, result in enumerate(results) if not result.has_diverged
        ]
        trainer.restore_epochs([(run, epoch_count) for run, _ in finite_results])
        last_logits = self._compute_held_out_logits()
        trainer.restore_epochs([(run, result.epoch) for run, result in finite_results])
        decoder_results: list[DecoderResult | RunError] = []
        for result, best, last in zip(
            results, self._compute_held_out_logits(), last_logits, strict=True
        ):
            if result.has_diverged:
                epoch = min(result.epoch + 1, epoch_count)
                decoder_results.append(
                    RunError(f"The decoder diverged in epoch {epoch}. Lower decoder.lr.")
                )
                continue
            losses, aucs = result.history[TRAIN_LOSS][:-1], result.history["auc"][1:]
            curves = {"loss": losses.tolist(), "val_auc": aucs.tolist()}
            decoder_results.append(DecoderResult(best=best, last=last, curves=curves))
        return decoder_results

    @torch.no_grad()
    def compute_states(self) -> Tensor:
        """Return the states of the current weights, in evaluation mode."""
        return self.decoder.eval()(self._create_input(), self.graph)

    def _create_input(self) -> EpochFeatures:
        is_graph_shared = self.runs[0].params.edges == "all"
        return EpochFeatures(self.graph.features, is_graph_shared=is_graph_shared)

    def _train_epoch(self, trainer: Trainer, adjust_loss: LossAdjustment | None) -> Tensor:
        """Validate the current weights and take one step. Both passes share the first layer."""
        x = self._create_input()
        with trainer.evaluation_mode():
            trainer.validate(self._val.compute_logits(self.decoder(x, self.graph)))
        sample = self._edge_sampler(self.graph)
        negatives = self._negative_sampler.draw_pairs(
            self._edge_sampler.generators, self._negative_count
        )
        states = self.decoder(x, sample.graph).contiguous()
        del x  # Frees the cached outputs that the backward pass does not read.
        loss = compute_link_loss(states, sample, negatives)
        if adjust_loss:
            loss = adjust_loss(loss, states)
        loss = loss + self.decoder.compute_penalty(states, self.graph)
        trainer.minimize(loss)
        return loss

    def _compute_held_out_logits(self) -> list[HeldOutLogits]:
        states = self.compute_states()
        logits = (pairs.compute_logits(states).cpu().numpy() for pairs in (self._val, self._test))
        return [HeldOutLogits(val, test) for val, test in zip(*logits, strict=True)]
