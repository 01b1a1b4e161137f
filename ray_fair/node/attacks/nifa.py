"""NIFA (Luo et al. 2024): connect injected nodes to the most uncertain nodes of each group."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ray_fair.core.errors import RunError
from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.injection import InjectionRun, create_injection_model, fit_injection
from ray_fair.node.attacks.packs import PackInputs, compute_pack
from ray_fair.node.attacks.params import InjectionParams
from ray_fair.node.attacks.targets import connect_injected_nodes, select_candidates
from ray_fair.node.task import Task


def get_target_pool(dataset: Dataset, task: Task, pool: str) -> np.ndarray:
    """Return the indices of the eligible targets, for `pool` in `labelled`, `train` and `all`.

    This reads only whether a node has a label, and not the label's value.
    """
    if pool == "train":
        return task.train.nodes
    return np.flatnonzero((dataset.sensitive if pool == "all" else dataset.labels) != UNKNOWN)


def create_injection_run(
    task: Task,
    pool: np.ndarray,
    scores: np.ndarray,
    params: InjectionParams,
    seed: int,
    *,
    stream_prefix: str = "",
    mixes_groups: bool = False,
) -> InjectionRun:
    """Connect injected nodes to the nodes of `pool` with the highest `scores`.

    Args:
        task: The graph and the training labels.
        pool: Indices of the eligible targets.
        scores: A score for each node of the graph, with shape (nodes,).
        params: The injection's parameters.
        seed: The run's seed.
        stream_prefix: Prepended to the names of the random streams.
        mixes_groups: If true, every injected node samples from the candidates of both groups.

    Raises:
        RunError: If a group has fewer than `params.degree` candidates.
    """
    candidates = select_candidates(task.graph, pool, scores, params.k)
    if mixes_groups:
        candidates = [np.concatenate(candidates)] * 2
    rng = create_rng(seed, f"{stream_prefix}wiring")
    structure = connect_injected_nodes(task.graph, candidates, params.nodes, params.degree, rng)
    return InjectionRun(
        task, structure, params, derive_seed(seed, f"{stream_prefix}injected features")
    )


def _create_run(
    inputs: PackInputs,
    *,
    data: StageOutput,
    uncertainty: StageOutput | None = None,
    params: InjectionParams,
    mixed: bool,
    split: int | None,
    seed: int,
) -> InjectionRun:
    (dataset, graph), task = inputs.get_dataset(data), inputs.create_task(data, split)
    if uncertainty:
        scores = uncertainty.arrays["uncertainty"]
    else:
        scores = create_rng(seed, "candidates").random(len(graph))
    pool = get_target_pool(dataset, task, params.pool)
    return create_injection_run(task, pool, scores, params, seed, mixes_groups=mixed)


def compute_edits(
    context: StageContext, members: Sequence[Mapping[str, Any]]
) -> list[StageOutput | RunError]:
    """Stage entry point: return an `Edit` output or a `RunError` for each member's arguments."""
    return compute_pack(
        members,
        partial(_create_run, PackInputs(Backend(context.device))),
        lambda runs: fit_injection(create_injection_model(runs), runs, context),
        lambda _, edit: edit.to_output(),
    )
