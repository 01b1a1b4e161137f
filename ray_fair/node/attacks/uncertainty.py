"""NIFA's uncertainty: the variance of a GCN's predictions over fixed masks on its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import TRAIN, UNKNOWN
from ray_fair.nn.backend import Backend
from ray_fair.nn.blocks import build_input
from ray_fair.nn.losses import cross_entropy
from ray_fair.nn.nodes import GraphInput, NodeSet
from ray_fair.node.attacks.masked_gcn import MaskedGCN
from ray_fair.node.attacks.packs import PackInputs, compute_pack
from ray_fair.node.attacks.params import UncertaintyParams
from ray_fair.node.attacks.surrogate import convert_graphs, create_seeded_module
from ray_fair.node.batch import LabelledNodes
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.task import NodeSplit, split_nodes
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer, TrainingResult


@dataclass(frozen=True, eq=False)
class UncertaintyRun:
    """The inputs of one run. In a batch, `params` may differ only in `uncertainty_lr`."""

    graph: Graph
    labelled: NodeSplit
    params: UncertaintyParams
    seed: int


def create_uncertainty_model(runs: Sequence[UncertaintyRun], backend: Backend) -> MaskedGCN:
    """Return one stacked model for `runs`, with its weight masks drawn."""
    constructor = partial(
        MaskedGCN,
        runs[0].graph.features.shape[1],
        runs[0].labelled.truth.classes,
        **runs[0].params.model_dump(include={"hidden", "samples", "keep"}),
    )
    seeds = [derive_seed(run.seed, "uncertainty") for run in runs]
    model = create_seeded_module([constructor] * len(runs), seeds, backend)
    model.draw_masks()
    return model


def fit_uncertainty(
    model: MaskedGCN, runs: Sequence[UncertaintyRun], context: StageContext
) -> list[np.ndarray | RunError]:
    """Train `model`. Return each run's uncertainties (nodes,), or a `RunError` if it diverged."""
    graphs = convert_graphs([run.graph for run in runs], model.generators.backend)
    results = _train_model(model, graphs, runs, context)
    variances = _compute_variances(model, graphs).cpu().numpy()
    return [
        RunError(
            f"The uncertainty model diverged with uncertainty_lr={run.params.uncertainty_lr}."
            " Decrease uncertainty_lr."
        )
        if result.has_diverged or not np.isfinite(values[: len(run.graph)]).all()
        else values[: len(run.graph)].copy()
        for run, result, values in zip(runs, results, variances, strict=True)
    ]


def _train_model(
    model: MaskedGCN,
    graphs: Sequence[GraphInput],
    runs: Sequence[UncertaintyRun],
    context: StageContext,
) -> list[TrainingResult]:
    nodes = NodeSet(graphs, [run.labelled.nodes for run in runs])
    labelled = LabelledNodes(nodes, 2, [run.labelled.truth.labels for run in runs])
    labels = labelled.labels.repeat_interleave(model.sample_count, 1)
    weights = labelled.weights.repeat_interleave(model.sample_count, 1) / model.sample_count
    settings = [OptimizerSettings(run.params.uncertainty_lr) for run in runs]
    model.prepare_training(*labelled.inputs)
    trainer = Trainer(model, settings, context)

    def run_epoch() -> Tensor:
        logits = model(*labelled.inputs).flatten(1, 2)
        loss = cross_entropy(logits, labels, weights) + model.compute_penalty()
        trainer.minimize(loss)
        return loss

    return trainer.fit(run_epoch, runs[0].params.uncertainty_steps)


@torch.no_grad()
def _compute_variances(model: MaskedGCN, graphs: Sequence[GraphInput]) -> Tensor:
    """Return the variance of each node's class probabilities, averaged over the classes."""
    inputs = build_input(NodeSet(graphs, [graph.all_nodes for graph in graphs]), 2)
    return model(*inputs).permute(0, 2, 3, 1).contiguous().softmax(2).var(1).mean(1)


def _create_run(
    inputs: PackInputs,
    *,
    data: StageOutput,
    attack: StageOutput | None = None,
    params: UncertaintyParams,
    every_label: bool,
    split: int | None,
    seed: int,
) -> UncertaintyRun:
    dataset, graph = inputs.get_dataset(data)
    if every_label:
        nodes = np.flatnonzero(dataset.labels != UNKNOWN)
    else:
        nodes = split_nodes(dataset, split)[TRAIN]
    if attack:
        graph = graph.apply_edit(Edit.from_output(attack))
    return UncertaintyRun(
        graph, NodeSplit.from_dataset(dataset, nodes, inputs.backend), params, seed
    )


def compute_uncertainties(
    context: StageContext, members: Sequence[Mapping[str, Any]]
) -> list[StageOutput | RunError]:
    """Stage entry point: return the array `uncertainty` or a `RunError` for each member."""
    backend = Backend(context.device)
    return compute_pack(
        members,
        partial(_create_run, PackInputs(backend)),
        lambda runs: fit_uncertainty(create_uncertainty_model(runs, backend), runs, context),
        lambda _, values: StageOutput({"uncertainty": values}),
    )
