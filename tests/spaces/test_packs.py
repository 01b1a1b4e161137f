import random
from dataclasses import replace
from itertools import chain

import pytest

from ray_fair.core.costs import Cost
from ray_fair.core.stages import Stage, TrainingStage, list_ancestors
from ray_fair.report.analysis.matching import get_expected_stats
from ray_fair.spaces.packs import (
    MAX_GPU_PACK_SIZE,
    GpuCapacity,
    build_pack_graph,
    estimate_device_memory,
    estimate_seconds,
    form_packs,
    split_pack,
)
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import load_space

GIB = 2**30
COST = Cost(device_memory=GIB)


def create_stage(index, **fields):
    fields = {"pack": "pack", "pack_size": 4, "cost": COST} | fields
    return Stage(name="stage", entry="entry", version=1, settings={"index": index}, **fields)


def create_runs(run_count, pack="pack", **fields):
    fields = {"pack": pack, "pack_size": 4, "cost": COST, "split": 1} | fields
    return [
        TrainingStage(name=pack, entry="entry", version=1, settings={"index": index}, **fields)
        for index in range(run_count)
    ]


def get_indices(packs):
    return [[stage.settings["index"] for stage in pack] for pack in packs]


def get_pack_sizes(*arguments, **keywords):
    return [len(pack) for pack in form_packs(*arguments, **keywords)]


def test_cpu_packs_have_near_equal_sizes_up_to_the_limit():
    assert get_pack_sizes(create_runs(10)) == [4, 3, 3]
    assert get_pack_sizes(create_runs(10), max_size=5) == [5, 5]
    assert get_pack_sizes([*create_runs(2), *create_runs(2), *create_runs(3, "other")]) == [2, 3]


def test_runs_with_a_shared_fit_count_once_and_are_split_last():
    runs = [replace(run, shared_fit=str(i % 3)) for i, run in enumerate(create_runs(6))]
    assert get_indices(form_packs(runs, max_size=2)) == [[0, 3, 1, 4], [2, 5]]
    assert (estimate_seconds(runs), estimate_device_memory(runs)) == (3, 3 * GIB)
    assert get_indices(split_pack(runs)) == [[0, 3], [1, 4, 2, 5]]
    assert get_indices(split_pack(runs[::3])) == [[0], [3]]


def test_members_are_ordered_by_graph_and_split_between_graphs():
    runs = create_runs(15, pack_size=9)
    runs = [replace(run, pack_order="zyxwv"[index % 5]) for index, run in enumerate(runs)]
    assert get_indices(form_packs(runs)) == [[0, 5, 10, 1, 6, 11, 2, 7, 12], [3, 8, 13, 4, 9, 14]]
    assert get_pack_sizes(runs, max_size=8) == [8, 7]


@pytest.mark.parametrize("seed", range(50))
def test_partition_keeps_every_member_and_respects_the_limit(seed):
    rng = random.Random(seed)
    run_count, size_limit, graph_count = (rng.randint(1, high) for high in (90, 30, 20))
    runs = create_runs(run_count, pack_size=size_limit)
    runs = [replace(run, pack_order=str(rng.randrange(graph_count))) for run in runs]
    packs = get_indices(form_packs(runs))
    assert sorted(chain(*packs)) == list(range(run_count))
    assert len(packs) == -(-run_count // size_limit)
    assert all(1 <= len(pack) <= size_limit for pack in packs)


def test_stage_is_never_packed_with_its_ancestor():
    clean_stages = [create_stage(index) for index in (0, 1)]
    attacks = [
        create_stage(2 + i, pack=None, parents={"parent": s}) for i, s in enumerate(clean_stages)
    ]
    attacked_stages = [create_stage(4 + i, parents={"parent": s}) for i, s in enumerate(attacks)]
    packs = form_packs([*clean_stages, *attacks, *attacked_stages])
    assert get_indices(packs) == [[0, 1], [2], [3], [4, 5]]
    assert build_pack_graph(packs).get_ready() == (0,)


@pytest.mark.parametrize(
    ("run_count", "member_memory", "pack_memory", "expected"),
    [
        (10, GIB, 16 * GIB, [10]),
        (20, GIB, 16 * GIB, [10, 10]),
        (2 * MAX_GPU_PACK_SIZE, 1, 16 * GIB, [MAX_GPU_PACK_SIZE] * 2),
        (2, 20 * GIB, 16 * GIB, [1, 1]),
        (8, 0, 16 * GIB, [4, 4]),
        (8, GIB, 0, [4, 4]),
    ],
)
def test_gpu_packs_are_limited_by_memory(run_count, member_memory, pack_memory, expected):
    runs = create_runs(run_count, cost=Cost(device_memory=member_memory))
    assert (
        get_pack_sizes(runs, capacity=GpuCapacity(gpu_count=1, pack_memory=pack_memory)) == expected
    )


def test_gpu_packs_are_small_enough_to_occupy_every_gpu():
    capacity = GpuCapacity(gpu_count=4, pack_memory=64 * GIB)
    assert get_pack_sizes(create_runs(10), capacity=capacity) == [3, 3, 2, 2]
    assert get_pack_sizes(create_runs(2), capacity=capacity) == [1, 1]
    assert get_pack_sizes(create_runs(10), max_size=10, capacity=capacity) == [10]
    slow_runs = create_runs(9, "slow", cost=replace(COST, seconds=3))
    assert get_pack_sizes([*slow_runs, *create_runs(9)], capacity=capacity) == [3, 3, 3, 9]


def test_fairvgnn_grid_has_few_packs_on_one_large_gpu():
    space = load_space("fairvgnn_grid")
    runs = plan_grid(space, lambda dataset: (dataset.name, get_expected_stats(dataset.name)))
    trainings = [run.training for run in runs]
    stages = [stage for stage in list_ancestors(trainings) if stage.entry]
    capacity = GpuCapacity(gpu_count=1, pack_memory=16 * GIB)
    assert min(get_pack_sizes(trainings, capacity=capacity)) >= 20
    # Ten uncertainty stages on Pokec need about 30 GiB, so they form two packs.
    assert get_pack_sizes(stages, capacity=capacity) == [5, 5, 5, 5, 10, 10, 10, 10]
    packs = form_packs([*stages, *trainings], capacity=capacity)
    assert max(map(estimate_device_memory, packs)) <= capacity.pack_memory
