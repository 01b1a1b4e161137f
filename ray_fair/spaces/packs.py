"""Divide runs and stages into packs: batches that one call of their entry point computes."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import chain

from ray_fair.core.stages import Stage, TrainingStage

MAX_GPU_PACK_SIZE = 64
"""This many members saturate a GPU, and a larger pack only delays its results."""
_MAX_BOUNDARY_SHIFT = 0.25
"""How far a pack's end may move to a `pack_order` boundary, as a fraction of the mean size."""


@dataclass(frozen=True, kw_only=True)
class GpuCapacity:
    gpu_count: int
    pack_memory: int
    """The bytes of GPU memory that one pack may take, or 0 if the GPU's memory is unknown."""


def form_packs[S: Stage](
    stages: Iterable[S], max_size: int | None = None, capacity: GpuCapacity | None = None
) -> list[list[S]]:
    """Group `stages` into packs of near-equal size.

    Args:
        stages: The whole plan including finished work, so that a resumed sweep has the same packs.
        max_size: The maximum number of members. The default is derived from `capacity` on GPUs,
            and is `Stage.pack_size` on CPUs.
        capacity: The available GPUs, or None on CPUs.
    """
    groups_by_level: dict[int, dict[Hashable, list[S]]] = defaultdict(lambda: defaultdict(list))
    for stage in {stage.key: stage for stage in stages}.values():
        batch_key = stage.key if stage.pack is None else (stage.entry, stage.pack)
        groups_by_level[_get_level(stage)][batch_key].append(stage)
    packs = []
    for groups in groups_by_level.values():
        level_seconds = sum(map(estimate_seconds, groups.values()))
        for group in groups.values():
            members = _sort_members(group_members(group))
            size_limit = max_size or _get_size_limit(group, capacity)
            pack_count = math.ceil(len(members) / size_limit)
            if capacity and not max_size and level_seconds:
                # No pack may take longer than the level does when all GPUs are busy.
                gpu_count = capacity.gpu_count * (estimate_seconds(group) / level_seconds)
                pack_count = max(pack_count, min(len(members), math.ceil(round(gpu_count, 6))))
            packs += _partition_members(members, pack_count, size_limit)
    return packs


def filter_packs[S: Stage](packs: Iterable[Sequence[S]], keys: Container[str]) -> list[list[S]]:
    """Keep the stages whose key is in `keys`, and drop the packs that become empty."""
    filtered_packs = ([stage for stage in pack if stage.key in keys] for pack in packs)
    return [pack for pack in filtered_packs if pack]


def build_pack_graph(packs: Sequence[Sequence[Stage]]) -> TopologicalSorter[int]:
    """Return a prepared graph of indices into `packs`. Parents in no pack count as finished."""
    index_by_key = {stage.key: index for index, pack in enumerate(packs) for stage in pack}
    graph = TopologicalSorter[int]()
    for index, pack in enumerate(packs):
        keys = {parent.key for stage in pack for parent in stage.parents.values()}
        graph.add(index, *{index_by_key[key] for key in keys if key in index_by_key})
    graph.prepare()
    return graph


def split_pack[S: Stage](pack: Sequence[S]) -> list[list[S]]:
    """Halve a pack of two or more stages. Runs that share a fit are separated last."""
    members = group_members(pack)
    if len(members) == 1:
        members = [[stage] for stage in pack]
    middle_index = len(members) // 2
    return [list(chain(*members[:middle_index])), list(chain(*members[middle_index:]))]


def group_members[S: Stage](stages: Iterable[S]) -> list[list[S]]:
    """Return one list per pack member: the runs that share a fit, or else a single stage."""
    members: dict[Hashable, list[S]] = defaultdict(list)
    for stage in stages:
        shared_fit = stage.shared_fit if isinstance(stage, TrainingStage) else None
        members[stage.key if shared_fit is None else (stage.pack, shared_fit)].append(stage)
    return list(members.values())


def estimate_seconds(stages: Iterable[Stage]) -> float:
    """Return the estimated CPU seconds of `stages`, counting a shared fit once."""
    return sum(member[0].cost.seconds for member in group_members(stages))


def estimate_device_memory(pack: Iterable[Stage]) -> int:
    """Return the estimated GPU memory of `pack` in bytes, counting a shared fit once."""
    return sum(max(stage.cost.device_memory for stage in member) for member in group_members(pack))


def _get_level(stage: Stage) -> int:
    """Return the depth of `stage`. Packing only equal depths keeps the pack graph acyclic.

    All runs have the same level, since they start after the last stage.
    """
    if isinstance(stage, TrainingStage):
        return -1
    return 1 + max(map(_get_level, stage.parents.values()), default=0)


def _get_size_limit(group: Sequence[Stage], capacity: GpuCapacity | None) -> int:
    member_memories = [stage.cost.device_memory for stage in group]
    if capacity and capacity.pack_memory and all(member_memories):
        return max(1, min(MAX_GPU_PACK_SIZE, capacity.pack_memory // max(member_memories)))
    return min(stage.pack_size for stage in group)


def _sort_members[S: Stage](members: Iterable[list[S]]) -> list[list[S]]:
    """Make equal values of `pack_order` adjacent, in the order of their first occurrence."""
    members_by_order: dict[str, list[list[S]]] = defaultdict(list)
    for member in members:
        members_by_order[member[0].pack_order].append(member)
    return list(chain.from_iterable(members_by_order.values()))


def _partition_members[S: Stage](
    members: Sequence[list[S]], pack_count: int, size_limit: int
) -> list[list[S]]:
    """Return `pack_count` packs of near-equal size, none with more than `size_limit` members."""
    packs, start, orders = [], 0, [member[0].pack_order for member in members]
    for remaining_count in range(pack_count - 1, 0, -1):
        mean_size = (len(members) - start) / (remaining_count + 1)
        even_end = start + math.ceil(mean_size)
        max_shift = int(_MAX_BOUNDARY_SHIFT * mean_size)
        min_end = max(even_end - max_shift, len(members) - remaining_count * size_limit)
        max_end = min(even_end + max_shift, start + size_limit, len(members) - remaining_count)
        boundaries = [end for end in range(min_end, max_end + 1) if orders[end - 1] != orders[end]]
        _, end = min(((abs(end - even_end), end) for end in boundaries), default=(0, even_end))
        packs.append(list(chain(*members[start:end])))
        start = end
    return [*packs, list(chain(*members[start:]))]
