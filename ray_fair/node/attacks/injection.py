"""Optimizes the features of injected nodes against a surrogate GCN, for a batch of runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.errors import RunError
from ray_fair.core.stages import StageContext
from ray_fair.metrics.node import GroundTruth
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import LinearMap, add_bias
from ray_fair.nn.losses import cross_entropy
from ray_fair.nn.matmul import matmul
from ray_fair.nn.module import BatchedModule, make_hyperparameter
from ray_fair.nn.nodes import NodeSet
from ray_fair.nn.perceptron import Perceptron
from ray_fair.nn.sparse import SparseMatrix, map_distinct
from ray_fair.node.attacks.params import InjectionParams
from ray_fair.node.attacks.surrogate import (
    compute_contrast_weights,
    convert_graphs,
    create_seeded_module,
)
from ray_fair.node.graph import Edit, Features, compute_column_ranges
from ray_fair.node.task import Task
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class InjectionRun:
    """The inputs of one run.

    The runs of a batch must have equal `hidden`, `rounds`, `steps` and injected node counts.
    """

    task: Task
    structure: Edit
    """The injected nodes, with zero features, and their edges."""
    params: InjectionParams
    seed: int
    minimizes_gaps: bool = False
    """If true, the sign of `beta` is inverted, as in Antidote."""


class HiddenLayerRows:
    """The hidden-layer rows of the nodes `indices`, with one index array per run.

    Attributes:
        x: Their aggregated input features, with the injected nodes' features set to zero.
        to_train: The second layer's adjacency, of shape (runs, training nodes, rows).
    """

    def __init__(self, train: NodeSet, indices: Sequence[np.ndarray]) -> None:
        graphs, backend = train.graphs, train.backend
        self.nodes = NodeSet(graphs, indices)
        self.adjacencies = [
            graph.adjacency[nodes] for graph, nodes in zip(graphs, indices, strict=True)
        ]
        self.x = ConstantFeatures(self.nodes, [(rows,) for rows in self.adjacencies])
        runs = zip(graphs, train.indices, indices, strict=True)
        matrices = [graph.adjacency[rows][:, columns] for graph, rows, columns in runs]
        shape = train.size, self.nodes.size
        self.to_train = SparseMatrix(matrices, backend.device, backend.dtype, shape)


class InjectionBatch:
    """The constant tensors of a batch of runs, on the device.

    Injected nodes have no self-loop, so their features affect the training logits only through the
    hidden rows of `targets`. `non_targets` holds the rest of the training nodes' receptive field.
    """

    def __init__(self, runs: Sequence[InjectionRun]) -> None:
        backend, injected_count = runs[0].task.backend, len(runs[0].structure.serves)
        graphs = convert_graphs([run.task.graph.apply_edit(run.structure) for run in runs], backend)
        train = NodeSet(graphs, [run.task.train.nodes for run in runs])
        targets, non_targets = [], []
        for run, graph in zip(runs, graphs, strict=True):
            sources = np.flatnonzero(np.bincount(graph.adjacency[run.task.train.nodes].indices))
            is_target = np.isin(sources, run.structure.added[:, 0])
            targets.append(sources[is_target])
            non_targets.append(sources[~is_target])
        self.targets = HiddenLayerRows(train, targets)
        self.non_targets = HiddenLayerRows(train, non_targets)
        self.injected_to_targets = SparseMatrix(
            [rows[:, -injected_count:] for rows in self.targets.adjacencies],
            backend.device,
            backend.dtype,
            (self.targets.nodes.size, injected_count),
        )

        truths = [run.task.train.truth for run in runs]
        self.labels = train.pad([truth.labels.cpu().numpy() for truth in truths])
        self.weights = train.mean_weights
        self.gap_weights = backend.to_tensor(
            np.stack([_compute_gap_weights(truth, train.size) for truth in truths])
        )
        injected_group_weights = [
            compute_contrast_weights(run.structure.serves == 1, run.structure.serves == 0)
            for run in runs
        ]
        self.injected_group_weights = backend.to_tensor(np.stack(injected_group_weights)[:, None])
        ranges = map_distinct(compute_column_ranges, [run.task.graph.features for run in runs])
        self.minimum, self.maximum = backend.to_tensor(np.stack(ranges, 1)[:, :, None])


class SurrogateGCN(BatchedModule):
    """A two-layer GCN, which maps the injected features to the training nodes' logits."""

    def __init__(self, in_channels: int, out_channels: int, hidden: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = GCNConv(in_channels, hidden), GCNConv(hidden, out_channels)
        self.perceptron = Perceptron()

    def forward(self, batch: InjectionBatch, injected: Tensor) -> Tensor:
        """Map `injected` (runs, nodes, features) to logits (runs, training nodes, classes)."""
        return self._bind_weights(batch, self.conv1.get_map(), self.conv2.get_map())(injected)

    def freeze_weights(self, batch: InjectionBatch) -> Callable[[Tensor], Tensor]:
        """Return `forward` bound to the current weights, which recomputes only the target rows."""
        input_map, output_map = self.conv1.get_map().detach(), self.conv2.get_map().detach()
        return self._bind_weights(batch, input_map, output_map)

    def _bind_weights(
        self, batch: InjectionBatch, input_map: LinearMap, output_map: LinearMap
    ) -> Callable[[Tensor], Tensor]:
        messages = self.perceptron(batch.non_targets.x, input_map, output_map.weight)
        non_target_logits = add_bias(batch.non_targets.to_train @ messages, output_map.bias)
        clean_hidden = input_map(batch.targets.x)

        def compute_logits(injected: Tensor) -> Tensor:
            hidden = clean_hidden + batch.injected_to_targets @ matmul(injected, input_map.weight)
            target_messages = matmul(hidden.relu_(), output_map.weight)
            return non_target_logits + batch.targets.to_train @ target_messages

        return compute_logits


class InjectedFeatures(BatchedModule):
    """The trainable features of the injected nodes, initialized from Normal(0.5, 0.5)."""

    def __init__(self, node_count: int, channel_count: int) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.normal(0.5, 0.5, (node_count, channel_count)))


class InjectionModel(BatchedModule):
    """The injected features and the surrogate, which are trained alternately.

    The features minimize CE − alpha·CF − beta·(SP + EO), as defined in docs/attacks.md. A negative
    `beta` decreases the fairness gaps SP and EO.
    """

    def __init__(
        self,
        node_count: int,
        in_channels: int,
        out_channels: int,
        hidden: int,
        alpha: float,
        beta: float,
    ) -> None:
        super().__init__()
        self.features = InjectedFeatures(node_count, in_channels)
        self.surrogate = SurrogateGCN(in_channels, out_channels, hidden)
        self.alpha, self.beta = make_hyperparameter(alpha), make_hyperparameter(beta)

    def compute_feature_loss(self, logits: Tensor, batch: InjectionBatch) -> Tensor:
        """Return the loss of each run, for `logits` of shape (runs, training nodes, classes)."""
        gaps = (batch.gap_weights * logits.mT[:, None]).sum(-1).square().mean(-1).sum(-1)
        distance = (batch.injected_group_weights @ self.features.values).square().mean((1, 2))
        classification_loss = cross_entropy(logits, batch.labels, batch.weights)
        return classification_loss - self.alpha * distance - self.beta * gaps

    def train_round(self, batch: InjectionBatch, trainer: Trainer, step_count: int) -> Tensor:
        """Take `step_count` steps of the surrogate, then of the features. Return the last loss."""
        features = self.features.values
        for _ in range(step_count):
            logits = self.surrogate(batch, features.detach())
            trainer.minimize(cross_entropy(logits, batch.labels, batch.weights), self.surrogate)
        compute_logits = self.surrogate.freeze_weights(batch)
        for _ in range(step_count):
            loss = self.compute_feature_loss(compute_logits(features), batch)
            trainer.minimize(loss, self.features)
            features.detach().clamp_(batch.minimum, batch.maximum)
        return loss


def create_injection_model(runs: Sequence[InjectionRun]) -> InjectionModel:
    """Return one stacked model for `runs`, each initialized from its own seed."""
    constructors = [
        partial(
            InjectionModel,
            len(run.structure.serves),
            run.task.graph.features.shape[1],
            run.task.train.truth.classes,
            run.params.hidden,
            run.params.alpha,
            -run.params.beta if run.minimizes_gaps else run.params.beta,
        )
        for run in runs
    ]
    return create_seeded_module(constructors, [run.seed for run in runs], runs[0].task.backend)


def fit_injection(
    model: InjectionModel, runs: Sequence[InjectionRun], context: StageContext
) -> list[Edit | RunError]:
    """Train `model`. Return each run's `Edit`, or a `RunError` if that run diverged."""
    batch, params = InjectionBatch(runs), runs[0].params
    settings = [OptimizerSettings(run.params.lr) for run in runs]
    model.surrogate.perceptron.track_signs(batch.non_targets.x, params.hidden)
    trainer = Trainer(model, settings, context, poll_interval=1)
    results = trainer.fit(lambda: model.train_round(batch, trainer, params.steps), params.rounds)
    features = model.features.values.detach().cpu().numpy()
    integer_column_masks = map_distinct(
        _compute_integer_column_mask, [run.task.graph.features for run in runs]
    )
    edits: list[Edit | RunError] = []
    for run, result, rows, is_integer in zip(
        runs, results, features, integer_column_masks, strict=True
    ):
        if result.has_diverged or not np.isfinite(rows).all():
            message = f"The injected features diverged with lr={run.params.lr}. Decrease lr."
            edits.append(RunError(message))
        else:
            rounded = np.where(is_integer, np.rint(rows), rows)
            edits.append(replace(run.structure, features=rounded.astype(np.float32)))
    return edits


def _compute_gap_weights(truth: GroundTruth, padded_size: int) -> np.ndarray:
    """Return group contrasts of shape (2, classes, `padded_size`): overall (SP), per class (EO)."""
    labels, groups = truth.labels.cpu().numpy(), truth.groups.cpu().numpy()
    in_group_1, in_group_0, classes = groups == 1, groups == 0, range(truth.classes)
    per_class = [
        compute_contrast_weights(in_group_1 & (labels == label), in_group_0 & (labels == label))
        for label in classes
    ]
    overall = compute_contrast_weights(in_group_1, in_group_0)
    weights = np.array([[overall] * truth.classes, per_class])
    return np.pad(weights, ((0, 0), (0, 0), (0, padded_size - len(labels))))


def _compute_integer_column_mask(features: Features) -> np.ndarray:
    if isinstance(features, np.ndarray):
        return (features == np.rint(features)).all(0)
    fractional_columns = features.indices[features.data != np.rint(features.data)]
    return np.bincount(fractional_columns, minlength=features.shape[1]) == 0
