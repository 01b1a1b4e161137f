"""Batched training of node models."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import StageContext
from ray_fair.nn.blocks import build_input
from ray_fair.nn.module import select_run, stack_modules
from ray_fair.nn.nodes import NodeSet
from ray_fair.nn.random import RunGenerators, fork_seeded_rng
from ray_fair.node.batch import GraphConverter, TrainingBatch
from ray_fair.node.fit import Diverged, Fit
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel
from ray_fair.node.models.params import NodeTrainingParams
from ray_fair.node.selection import create_validation, extract_curves
from ray_fair.node.task import Task
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class NodeRun:
    """The data, parameters and seed of one training run."""

    task: Task
    params: NodeTrainingParams
    seed: int


def create_model(model_class: type[NodeModel], run: NodeRun) -> NodeModel:
    """Construct a built-in model, initialized from `run.seed`.

    The constructor receives the feature count, the class count, and those fields of `run.params`
    that its signature has.
    """
    parameter_names = inspect.signature(model_class).parameters.keys()
    with fork_seeded_rng(derive_seed(run.seed, "victim", "initialisation"), torch.device("cpu")):
        return model_class(
            run.task.graph.features.shape[1],
            run.task.train.truth.classes,
            **run.params.model_dump(include=set(parameter_names)),
        )


def train_models(
    models: Sequence[NodeModel],
    runs: Sequence[NodeRun],
    protocol: Protocol,
    context: StageContext,
    *,
    is_static: bool = True,
) -> list[Fit | Diverged]:
    """Train copies of `models` in as few batches as their batch signatures allow.

    Args:
        models: One untrained model per run. They must agree in shapes and step counts.
        runs: The data, parameters and seed of each model.
        protocol: `strict` or `paper`.
        context: Stores the checkpoints.
        is_static: Passed to `Trainer`.

    Returns:
        For each run, in order, its `Fit`, or `Diverged` if its loss or logits were not finite.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, (model, run) in enumerate(zip(models, runs, strict=True)):
        signature = model.get_batch_signature(run.task.graph, protocol)
        groups[signature, len(run.task.val.nodes)].append(index)
    fits: dict[int, Fit | Diverged] = {}
    for group_index, indices in enumerate(groups.values()):
        group_models = [models[index] for index in indices]
        group_runs = [runs[index] for index in indices]
        contexts = (
            context.create_part_context(2 * group_index, is_last=False),
            context.create_part_context(
                2 * group_index + 1, is_last=group_index == len(groups) - 1
            ),
        )
        group_fits = _train_batch(group_models, group_runs, protocol, contexts, is_static)
        fits |= zip(indices, group_fits, strict=True)
    return [fits[index] for index in range(len(runs))]


def _train_batch(
    models: Sequence[NodeModel],
    runs: Sequence[NodeRun],
    protocol: Protocol,
    contexts: tuple[StageContext, StageContext],
    is_static: bool,
) -> list[Fit | Diverged]:
    tasks, seeds = [run.task for run in runs], [run.seed for run in runs]
    backend, (prepare_context, fit_context) = tasks[0].backend, contexts
    generators = RunGenerators([derive_seed(seed, "victim", "noise") for seed in seeds], backend)
    model = stack_modules(models, generators)
    converter = GraphConverter(models[0].get_adjacency, backend)
    batch = TrainingBatch(tasks, seeds, protocol, converter, model.hop_count)
    settings = [OptimizerSettings(run.params.lr, run.params.weight_decay) for run in runs]
    model.prepare(batch, settings, prepare_context)
    decayed_parameters = model.get_decayed_parameters()
    trainer = Trainer(model, settings, fit_context, decayed=decayed_parameters, is_static=is_static)
    validation = create_validation(
        [task.val.truth for task in tasks], [run.params for run in runs], protocol
    )
    results = trainer.fit(
        lambda: model.train_epoch(batch, trainer), runs[0].params.epochs, validation
    )

    fits: list[Fit | Diverged] = []
    for index, result in enumerate(results):
        if result.has_diverged:
            fits.append(Diverged(result.epoch))
            continue
        trained_model = select_run(model, index) if len(runs) > 1 else model
        hidden = None
        if trained_model.embedding_hop_count is not None:
            hidden = partial(
                _run_inference, trained_model.embed, trained_model.embedding_hop_count, converter
            )
        fit = Fit(
            logits=partial(_run_inference, trained_model, trained_model.hop_count, converter),
            hidden=hidden,
            epoch=result.epoch,
            curves=extract_curves(result.history),
            notes={**result.notes, **model.notes},
        )
        fits.append(fit)
    return fits


@torch.no_grad()
def _run_inference(
    forward: Callable[..., Tensor],
    hop_count: int,
    converter: GraphConverter,
    graph: Graph,
    nodes: np.ndarray,
) -> Tensor:
    inputs = build_input(NodeSet([converter.convert(graph)], [nodes]), hop_count)
    return forward(*inputs)[0, : len(nodes)]
