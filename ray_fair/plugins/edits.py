"""The stages of a user's attack and defense, which validate and normalize its return value."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from ray_fair.core.errors import RunError
from ray_fair.core.registry import Protocol
from ray_fair.core.stages import StageContext, StageOutput
from ray_fair.data.dataset import UNKNOWN, Dataset
from ray_fair.data.graph import to_undirected_edges
from ray_fair.nn.backend import Backend
from ray_fair.node.defenses.protection import Protection, build_perturbed_task, shift_new_nodes
from ray_fair.node.graph import Edit
from ray_fair.node.task import Task
from ray_fair.plugins.call import MethodCall
from ray_fair.plugins.isolation import LoadedMethod


def compute_attack(
    context: StageContext,
    *,
    data: StageOutput,
    call: MethodCall,
    protocol: Protocol,
    split: int | None,
    seed: int,
) -> StageOutput:
    """Run a user's attack on the clean graph. Raise `RunError` if its `Edit` is invalid."""
    task = Task.from_dataset(Dataset.from_arrays(data.arrays), split, Backend(context.device))
    edit = _call_method(call, "attack", Edit, task, protocol, seed)
    return _normalize_edit(edit, task, call.source.name).to_output()


def compute_defense(
    context: StageContext,
    *,
    data: StageOutput,
    attack: StageOutput | None = None,
    call: MethodCall,
    protocol: Protocol,
    split: int | None,
    seed: int,
) -> StageOutput:
    """Run a user's defense on the training graph. Raise `RunError` if its result is invalid."""
    clean = Task.from_dataset(Dataset.from_arrays(data.arrays), split, Backend(context.device))
    task = build_perturbed_task(clean, Edit.from_output(attack) if attack else None, None)
    protection = _call_method(call, "defense", Protection, task, protocol, seed)
    name = call.source.name
    edit = _normalize_edit(protection.edit, task, name)
    masked = np.unique(_convert_indices(protection.masked, name, "masked"))
    if not np.isin(masked, task.train.nodes).all() or len(masked) == len(task.train.nodes):
        raise RunError(
            f"{name}: masked must contain some of task.train.nodes, and leave at least one."
        )
    clean_node_count, node_count = len(clean.graph), len(task.graph)
    if ((edit.added >= clean_node_count) & (edit.added < node_count)).any():
        raise RunError(
            f"{name}: added has an edge to one of the attacker's nodes, which a clean test graph "
            "lacks. Exclude the last len(task.graph.serves) nodes."
        )
    edit = shift_new_nodes(edit, node_count, clean_node_count - node_count)
    return Protection(edit=edit, masked=masked).to_output()


def _call_method(
    call: MethodCall, purpose: str, return_type: type, task: Task, protocol: Protocol, seed: int
) -> Any:
    method, task = LoadedMethod.load(call), deepcopy(task)
    if protocol == "strict":
        task.val.truth.labels.fill_(UNKNOWN)
    result = method.call_with_seed(seed, purpose, task.backend.device, task=task, protocol=protocol)
    return method.check_type(result, return_type)


def _normalize_edit(edit: Edit, task: Task, name: str) -> Edit:
    """Validate `edit`. Keep only the pairs that change the graph, each once as (u, v), u < v."""
    graph, feature_count = task.graph, task.graph.features.shape[1]
    features = _convert_to_numpy(edit.features).astype(np.float32)
    serves = _convert_indices(edit.serves, name, "serves")
    if len(features) and (
        features.shape[1:] != (feature_count,) or not np.isfinite(features).all()
    ):
        raise RunError(
            f"{name}: features must contain {feature_count} finite numbers for each new node."
        )
    serves = serves if serves.size else np.full(len(features), UNKNOWN)
    groups = np.arange(UNKNOWN, task.train.truth.group_count)
    if serves.shape != (len(features),) or not np.isin(serves, groups).all():
        raise RunError(
            f"{name}: serves must contain a group for each row of features, or be omitted."
        )
    ranges = _convert_to_numpy(edit.ranges).astype(np.float32)
    if len(ranges) and (ranges.shape != (2, feature_count) or not np.isfinite(ranges).all()):
        raise RunError(
            f"{name}: ranges must contain 2 × {feature_count} finite numbers, or be omitted."
        )
    node_count = len(graph) + len(serves)

    def normalize_pairs(field: str, *, is_edge: bool) -> np.ndarray:
        pairs = _convert_indices(getattr(edit, field), name, field)
        if pairs.size and (pairs.shape[1:] != (2,) or pairs.min() < 0 or pairs.max() >= node_count):
            raise RunError(
                f"{name}: {field} must be pairs × 2 nodes from 0 to {node_count - 1}. It has shape "
                f"{pairs.shape}, and nodes from {pairs.min()} to {pairs.max()}."
            )
        pairs = to_undirected_edges(pairs.reshape(-1, 2), node_count)
        return pairs[np.isin(pairs @ (node_count, 1), graph.edges @ (node_count, 1)) == is_edge]

    return Edit(
        added=normalize_pairs("added", is_edge=False),
        removed=normalize_pairs("removed", is_edge=True),
        features=features,
        serves=serves,
        ranges=ranges,
    )


def _convert_to_numpy(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def _convert_indices(value: Any, name: str, field: str) -> np.ndarray:
    array = _convert_to_numpy(value)
    if array.size and array.dtype.kind not in "iu":
        raise RunError(f"{name}: {field} must contain integers, not {array.dtype}.")
    return array.astype(np.int64)
