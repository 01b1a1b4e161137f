"""The resumable, data-parallel training loop of all fine-tuning stages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.core.stages import Arrays, StageOutput
from ray_fair.link.lm.batching import split_micro_batches
from ray_fair.link.lm.distributed import all_reduce_sum, get_rank, shard_by_rank
from ray_fair.link.lm.link_predictor import LinkPredictor
from ray_fair.link.lm.optimizer import FlatAdamW
from ray_fair.metrics.link import compute_link_metrics, select_threshold
from ray_fair.nn.random import fork_seeded_rng
from ray_fair.training.checkpoints import Checkpointer

type ValidationMetrics = dict[str, float]

_LOSS_CURVE_POINT_COUNT = 100


@dataclass(frozen=True, kw_only=True)
class TuningObjective:
    """The loss of a batch is the sum, over its example types, of that type's mean loss."""

    examples: np.ndarray
    """Node indices of shape (examples, pairs per example, 2)."""
    compute_losses: Callable[[Tensor, np.ndarray], Tensor]
    """Maps the logits (batch, pairs per example) and example indices to one loss per example."""
    example_types: np.ndarray | None = None
    """A non-negative integer for each example. None if all have the same type."""

    def compute_weights(self, batch: np.ndarray) -> np.ndarray:
        """Return the weight of each example of `batch` in the batch's loss."""
        types = np.zeros_like(batch) if self.example_types is None else self.example_types[batch]
        return (1 / np.bincount(types)[types]).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class TuningSchedule:
    lr: float
    epoch_count: int
    validation_count: int
    """Validations are evenly spaced, and the last follows the last step."""
    uses_dropout: bool
    criterion: Callable[[ValidationMetrics], float] | None = None
    """The first validated step that minimizes `criterion` is selected; if None, the last step."""


@dataclass(frozen=True)
class ValidatedStep:
    step: int
    criterion_value: float
    weights: Tensor
    val_embeddings: Tensor


def compute_validation_metrics(
    predictor: LinkPredictor, val_embeddings: Tensor
) -> ValidationMetrics:
    """Return the link head's metrics on the validation pairs."""
    logits, val = predictor.score_validation_pairs(val_embeddings), predictor.val
    threshold = select_threshold(logits, val.is_linked, predictor.protocol)
    groups = predictor.sensitive[val.endpoints]
    metrics, _ = compute_link_metrics(logits, val.is_linked, groups, threshold, predictor.protocol)
    metrics["loss"] = float(np.logaddexp(0, np.where(val.is_linked, -logits, logits)).mean())
    return {f"val_{name}": metrics[name] for name in ("loss", "auc", "accuracy", "dp_m", "eo_m")}


def accumulate_gradients(
    predictor: LinkPredictor, objective: TuningObjective, batch: np.ndarray, step: int
) -> Tensor:
    """Accumulate this worker's part of the gradient of `batch`, and return its part of the loss.

    Micro-batches and dropout masks depend on `batch` and `step`, not on the number of workers.
    """
    examples = objective.examples[batch]
    weights = torch.from_numpy(objective.compute_weights(batch)).to(predictor.device)
    micro_batches = split_micro_batches(
        examples.reshape(len(batch), -1),
        predictor.encoder.lengths,
        predictor.params.micro_batch_tokens,
    )
    total_loss = torch.zeros((), device=predictor.device)
    for index, rows in shard_by_rank(micro_batches):
        with fork_seeded_rng(derive_seed(predictor.seed, "dropout", step, index), predictor.device):
            logits = predictor.compute_logits(examples[rows])
            loss = objective.compute_losses(logits, batch[rows]) @ weights[rows]
            loss.backward()
        total_loss += loss.detach()
    return total_loss


class FineTuner:
    """Tunes `predictor`. The weights of `start`, if given, are step 0, which can be selected."""

    def __init__(
        self,
        predictor: LinkPredictor,
        objective: TuningObjective,
        schedule: TuningSchedule,
        start: StageOutput | None = None,
    ) -> None:
        self._predictor, self._objective, self._schedule = predictor, objective, schedule
        self._start = start
        initial_embeddings = predictor.load_parent(start) if start else None
        self._steps_per_epoch = math.ceil(len(objective.examples) / predictor.params.batch_size)
        self._step_count = schedule.epoch_count * self._steps_per_epoch
        self._optimizer = FlatAdamW(predictor.get_parameters(), schedule.lr, self._step_count)
        # A micro-batch uses few rows of the word embeddings, so a sparse gradient is faster.
        word_embeddings = predictor.model.get_input_embeddings().weight
        for module in predictor.model.modules():
            if isinstance(module, nn.Embedding) and module.weight is word_embeddings:
                module.sparse = True
        self._completed_step_count = 0
        self._best: ValidatedStep | None = None
        if initial_embeddings is not None:
            self._update_best_step(initial_embeddings)
        self._checkpoints = Checkpointer(predictor.context)

    def fit(self) -> StageOutput:
        """Train, or resume from the context's checkpoint, and return the selected step's output.

        Raises:
            RunError: If the loss or the embeddings are not finite.
        """
        predictor, context, step_count = self._predictor, self._predictor.context, self._step_count
        if checkpoint := context.load_checkpoint():
            self._load_checkpoint(checkpoint)
        elif self._best:
            context.log(0, compute_validation_metrics(predictor, self._best.val_embeddings))
        validation_count = min(self._schedule.validation_count, step_count)
        validation_steps = {
            math.ceil(step_count * (index + 1) / validation_count)
            for index in range(validation_count)
        }
        losses = []
        for batch in self._iterate_remaining_batches():
            losses.append(self._train_batch(batch))
            step = self._completed_step_count
            if step % math.ceil(step_count / _LOSS_CURVE_POINT_COUNT) == 0 or step == step_count:
                context.log(step, {"loss": float(np.mean(losses))})
                losses.clear()
            if step in validation_steps:
                self._validate_weights()
            self._save_checkpoint_if_due(
                step in validation_steps or step % self._steps_per_epoch == 0
            )

        best = self._best
        assert best
        self._optimizer.weights.copy_(best.weights)
        metrics = compute_validation_metrics(predictor, best.val_embeddings)
        metrics |= {"steps": step_count, "chosen_step": best.step}
        if self._start and best.step == 0:
            return StageOutput(self._start.arrays, metrics, dict(self._start.weights))
        return predictor.create_output(best.val_embeddings, metrics)

    def _iterate_remaining_batches(self) -> Iterator[np.ndarray]:
        batch_size, example_count = self._predictor.params.batch_size, len(self._objective.examples)
        for epoch in range(self._schedule.epoch_count):
            order = create_rng(self._predictor.seed, "order", epoch).permutation(example_count)
            first_index = self._completed_step_count - epoch * self._steps_per_epoch
            for index in range(first_index, self._steps_per_epoch):
                yield order[index * batch_size : (index + 1) * batch_size]

    def _train_batch(self, batch: np.ndarray) -> float:
        predictor, step = self._predictor, self._completed_step_count
        predictor.set_dropout(self._schedule.uses_dropout)
        loss = all_reduce_sum(accumulate_gradients(predictor, self._objective, batch, step)).item()
        if not math.isfinite(loss):
            raise RunError(f"The loss was {loss} at step {step + 1}. Lower the learning rate.")
        all_reduce_sum(self._optimizer.gradient)
        self._optimizer.step()
        self._completed_step_count += 1
        return loss

    def _validate_weights(self) -> None:
        predictor, step = self._predictor, self._completed_step_count
        predictor.set_dropout(False)
        embeddings = predictor.embed_validation_nodes()
        if not embeddings.isfinite().all():
            raise RunError(f"The weights diverged by step {step}. Lower the learning rate.")
        predictor.context.log(step, self._update_best_step(embeddings))

    def _update_best_step(self, val_embeddings: Tensor) -> ValidationMetrics:
        """Keep the current weights if they are the best so far, and return their metrics."""
        metrics = compute_validation_metrics(self._predictor, val_embeddings)
        criterion = self._schedule.criterion
        value = criterion(metrics) if criterion else 0.0
        if criterion is None or self._best is None or value < self._best.criterion_value:
            weights = self._optimizer.weights.to("cpu", copy=True)
            self._best = ValidatedStep(self._completed_step_count, value, weights, val_embeddings)
        return metrics

    def _save_checkpoint_if_due(self, is_phase_end: bool) -> None:
        is_due = self._checkpoints.is_due(is_phase_end=is_phase_end)
        if get_rank() != 0 or self._completed_step_count == self._step_count or not is_due:
            return
        state = {"done": np.array(self._completed_step_count), **self._optimizer.to_arrays()}
        if best := self._best:
            state |= {
                "best.step": np.array(best.step),
                "best.rank": np.array(best.criterion_value),
                "best.weights": best.weights.numpy(),
                "best.val_embeddings": best.val_embeddings.cpu().numpy(),
            }
        self._checkpoints.save(state)

    def _load_checkpoint(self, state: Arrays) -> None:
        self._completed_step_count = int(state["done"])
        self._optimizer.load_arrays(state, self._completed_step_count)
        if "best.step" in state:
            self._best = ValidatedStep(
                int(state["best.step"]),
                float(state["best.rank"]),
                torch.tensor(state["best.weights"]),
                torch.tensor(state["best.val_embeddings"], device=self._predictor.device),
            )
