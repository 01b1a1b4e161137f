"""Helpers for surrogate models: seeded construction, graph conversion and result checks."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import derive_seed
from ray_fair.nn.backend import Backend
from ray_fair.nn.module import stack_modules
from ray_fair.nn.nodes import GraphInput
from ray_fair.nn.random import RunGenerators, fork_seeded_rng
from ray_fair.node.batch import GraphConverter
from ray_fair.node.graph import Graph
from ray_fair.training.trainer import TrainingResult

_DIVERGENCE_MESSAGE = "The attack's surrogate diverged. Decrease attack.lr."


def create_seeded_module[Module: nn.Module](
    constructors: Sequence[Callable[[], Module]], seeds: Sequence[int], backend: Backend
) -> Module:
    """Return one stacked module. Each seed determines its run's initial weights and noise."""
    modules = []
    for constructor, seed in zip(constructors, seeds, strict=True):
        with fork_seeded_rng(derive_seed(seed, "initialisation"), torch.device("cpu")):
            modules.append(constructor())
    generators = RunGenerators([derive_seed(seed, "noise") for seed in seeds], backend)
    return stack_modules(modules, generators)


def convert_graphs(graphs: Sequence[Graph], backend: Backend) -> list[GraphInput]:
    """Return each graph with D^-½ (A + I) D^-½ as its adjacency. Identical graphs share one."""
    return list(map(GraphConverter(attrgetter("propagation"), backend).convert, graphs))


def compute_contrast_weights(first_mask: np.ndarray, second_mask: np.ndarray) -> np.ndarray:
    """Return `w` such that `w @ x == x[first_mask].mean() - x[second_mask].mean()`.

    Both masks are boolean with shape (nodes,). If either selects no node, `w` is all zeros.
    """
    if not (first_mask.any() and second_mask.any()):
        return np.zeros(len(first_mask))
    return first_mask / first_mask.sum() - second_mask / second_mask.sum()


def require_both_groups(groups: np.ndarray, subset_name: str) -> None:
    """Raise `RunError` unless `groups` contains both 0 and 1. The message names `subset_name`."""
    for group in (0, 1):
        if group not in groups:
            raise RunError(
                f"No {subset_name} node is in group {group}, so the parity gap is undefined."
                " Choose another split_seed."
            )


def require_finite(*tensors: Tensor) -> None:
    """Raise `RunError` if any of `tensors` contains NaN or infinity."""
    if not all(values.isfinite().all() for values in tensors):
        raise RunError(_DIVERGENCE_MESSAGE)


def require_no_divergence(result: TrainingResult, surrogate: nn.Module) -> None:
    """Raise `RunError` if training diverged or a parameter of `surrogate` is not finite."""
    if result.has_diverged:
        raise RunError(_DIVERGENCE_MESSAGE)
    require_finite(*surrogate.parameters())
