"""A user's model: a PyG module or a `NodeModel` with the shared trainer, or a custom loop."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ray_fair.core.dataset_stats import DatasetStats
from ray_fair.core.registry import Params, Protocol
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import StageContext
from ray_fair.node.fit import Diverged, Fit
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel
from ray_fair.node.models.params import NodeTrainingParams
from ray_fair.node.selection import create_validation, extract_curves
from ray_fair.node.training import NodeRun, train_models
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.isolation import LoadedMethod
from ray_fair.plugins.tensors import build_module, check_output_shape, materialize_module, tensors
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.trainer import Trainer

type NodeFunction = Callable[[Graph, np.ndarray], Tensor]


def check_construction(method: LoadedMethod, params: Params, stats: DatasetStats) -> None:
    """Construct the module once, so that an error surfaces during planning."""
    build_module(method, stats.features, stats.classes)


def train_user_model(call: MethodCall, run: NodeRun, protocol: Protocol) -> Fit | Diverged:
    """Import and train a user's model for one run.

    Raises:
        RunError: If the user's code raises an exception or returns an invalid value.
    """
    method, task, seed = LoadedMethod.load(call), run.task, run.seed
    device, class_count = task.backend.device, task.train.truth.classes
    if isinstance(run.params, NodeTrainingParams):
        fit = _train_module(method, run, protocol)
    else:
        # The user's code receives copies, here and below, since other runs share these arrays.
        result = method.call_with_seed(
            seed, "victim", device, task=deepcopy(task), protocol=protocol
        )
        fit = method.check_type(result, Fit, Diverged)
    if isinstance(fit, Diverged):
        return fit

    def call_isolated(function: NodeFunction, graph: Graph, nodes: np.ndarray) -> Tensor:
        with method.activate(derive_seed(seed, "victim", "scoring"), device):
            return function(deepcopy(graph), nodes.copy())

    def compute_logits(graph: Graph, nodes: np.ndarray) -> Tensor:
        logits = call_isolated(fit.logits, graph, nodes)
        return check_output_shape(method, logits, len(nodes), class_count).to(device)

    return replace(
        fit,
        logits=compute_logits,
        hidden=partial(call_isolated, fit.hidden) if fit.hidden else None,
        epoch=int(fit.epoch),
        curves={name: [float(value) for value in curve] for name, curve in fit.curves.items()},
    )


def _train_module(method: LoadedMethod, run: NodeRun, protocol: Protocol) -> Fit | Diverged:
    task, params = run.task, run.params
    backend, class_count = task.backend, task.train.truth.classes

    def create_module(graph: Graph) -> tuple[nn.Module, Callable[[], Tensor]]:
        with method.activate(derive_seed(run.seed, "victim", "initialisation"), backend.device):
            module = build_module(method, graph.features.shape[1], class_count)
            if not isinstance(module, NodeModel):
                x, edge_index = tensors(graph, backend)
                materialize_module(module, backend, x, edge_index)
        return module, lambda: check_output_shape(
            method, module(x, edge_index), len(x), class_count
        )

    def run_epoch() -> Tensor:
        loss = cross_entropy(forward()[task.train.nodes], task.train.truth.labels)
        trainer.minimize(loss)
        with trainer.evaluation_mode():
            trainer.validate(forward()[None, task.val.nodes])
        return loss

    @torch.no_grad()
    def compute_logits(graph: Graph, nodes: np.ndarray) -> Tensor:
        # Create a module for each graph, since a layer with `cached=True` reuses its first graph.
        module, compute_all_logits = create_module(graph)
        module.eval().load_state_dict(trained_module.state_dict())
        return compute_all_logits()[nodes]

    trained_module, forward = create_module(task.graph)
    with method.activate(derive_seed(run.seed, "victim", "dropout"), backend.device):
        if isinstance(trained_module, NodeModel):
            run_copy = replace(run, task=deepcopy(task))
            fits = train_models(
                [trained_module], [run_copy], protocol, StageContext(), is_static=False
            )
            return fits[0]
        settings = OptimizerSettings(params.lr, params.weight_decay)
        trainer = Trainer(trained_module, [settings], is_static=False)
        validation = create_validation([task.val.truth], [params], protocol)
        (result,) = trainer.fit(run_epoch, params.epochs, validation)
    if result.has_diverged:
        return Diverged(result.epoch)
    curves = extract_curves(result.history)
    return Fit(logits=compute_logits, epoch=result.epoch, curves=curves, notes=result.notes)
