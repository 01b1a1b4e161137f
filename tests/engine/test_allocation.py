"""Resource allocation for given nodes, without Ray."""

from dataclasses import replace

import pytest

from ray_fair.core.errors import InputError
from ray_fair.core.stages import Stage
from ray_fair.engine.ray.allocation import ClusterNodes, allocate_resources
from ray_fair.engine.ray.autoscaler import read_scalable_nodes
from ray_fair.spaces.keys import Resources

GIB = 2**30
ATTACK_STAGE = Stage(name="attack", entry="", version=1)
EMBEDDING_STAGE = replace(ATTACK_STAGE, hints={"lm_source": None})
FINE_TUNING_STAGE = replace(EMBEDDING_STAGE, fine_tunes=True)


def allocate_nodes(live_nodes, settings=(), scalable_nodes=()):
    cluster = ClusterNodes(live_nodes, head_id="head", driver_id="head", scalable=scalable_nodes)
    return allocate_resources(Resources.model_validate(dict(settings)), cluster)


@pytest.mark.parametrize(
    ("is_worker_live", "settings", "expected"),
    [
        (True, {}, ("cuda", 2)),
        (True, {"resources.gpus": 0.25}, ("cuda", 8)),
        (True, {"device": "cpu"}, ("cpu", 12)),
        (False, {}, ("cpu", 12)),
        (False, {"device": "cuda"}, ("cuda", 2)),
    ],
)
def test_uses_gpus_that_are_live_or_requested(is_worker_live, settings, expected):
    worker = {"CPU": 8, "GPU": 2}
    live_nodes = {"head": {"CPU": 4}} | ({"worker": worker} if is_worker_live else {})
    allocation = allocate_nodes(live_nodes, settings, [worker]).language_model
    assert (allocation.device, allocation.slot_count) == expected


@pytest.mark.parametrize(
    ("head", "settings", "scalable_nodes", "expected_slot_count", "is_head_excluded"),
    [
        ({"CPU": 8}, {"device": "cpu"}, [], 4, True),
        ({"CPU": 8, "GPU": 2}, {}, [], 3, False),
        ({"CPU": 8}, {"device": "cpu", "resources.cpus": 8}, [], 1, False),
        ({}, {}, [{"CPU": 4, "GPU": 1}] * 3, 3, False),
    ],
)
def test_excludes_head_unless_needed(
    head, settings, scalable_nodes, expected_slot_count, is_head_excluded
):
    live_nodes = {"head": head, "worker": {"CPU": 4, "GPU": 1}}
    allocation = allocate_nodes(live_nodes, settings, scalable_nodes).language_model
    assert allocation.remote_node_ids == ["worker"]
    assert (allocation.slot_count, bool(allocation.label_selector)) == (
        expected_slot_count,
        is_head_excluded,
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [(0.25, 11), (1, 3), (1, 3)]),
        ({"resources.gpus": 0.5}, [(0.5, 6)] * 3),
        ({"resources.gpus": 0.5, "resources.workers": 2}, [(0.5, 6), (1, 3), (1, 3)]),
        ({"resources.gpus": 0.1, "resources.workers": 3}, [(0.1, 23), (1, 3), (1, 3)]),
        ({"device": "cpu"}, [(0, 35)] * 3),
        ({"device": "cpu", "resources.workers": 2}, [(0, 35)] * 3),
    ],
)
def test_gpu_fraction_and_slots_by_stage_type(settings, expected):
    live_nodes = {
        "head": {"CPU": 2, "memory": 10.5 * GIB},
        "small_node": {"CPU": 3, "GPU": 1},
        "large_node": {"CPU": 32, "GPU": 2},
    }
    allocations = allocate_nodes(live_nodes, settings)
    assert allocations.language_model.max_fine_tuning_count == 10
    stage_allocations = map(
        allocations.get_for_stage, (ATTACK_STAGE, EMBEDDING_STAGE, FINE_TUNING_STAGE)
    )
    assert [
        (allocation.gpus, allocation.slot_count) for allocation in stage_allocations
    ] == expected


@pytest.mark.parametrize("settings", [{}, {"resources.gpus": 0.5}, {"resources.gpus": 0.25}])
def test_rejects_more_ranks_than_gpus(settings):
    with pytest.raises(InputError, match=r"resources.workers=2 .* one whole GPU each"):
        allocate_nodes({"head": {"CPU": 16, "GPU": 1}}, settings | {"resources.workers": 2})


def allocate_packs(node, settings=()):
    return replace(allocate_nodes({"head": node}, settings).default, gpu_memory=100 * GIB)


@pytest.mark.parametrize(
    ("node", "pack_count", "pack_memory", "expected"),
    [
        ({"CPU": 16, "GPU": 1}, 1, GIB, (0.25, 4)),
        ({"CPU": 16, "GPU": 1}, 9, 30 * GIB, (0.5, 2)),
        ({"CPU": 16, "GPU": 1}, 9, 500 * GIB, (1, 1)),
        ({"CPU": 16, "GPU": 4}, 16, GIB, (0.25, 16)),
        ({"CPU": 16, "GPU": 4}, 9, GIB, (0.5, 8)),
        ({"CPU": 16, "GPU": 4}, 3, GIB, (1, 4)),
        ({"CPU": 8, "GPU": 4}, 99, GIB, (0.5, 8)),
    ],
)
def test_gpu_fraction_grows_for_memory_and_idle_gpus(node, pack_count, pack_memory, expected):
    allocation = allocate_packs(node).fit_gpu_share(pack_count, pack_memory)
    assert (allocation.gpus, allocation.slot_count) == expected


def test_explicit_gpu_fraction_is_fixed():
    allocation = allocate_packs({"CPU": 16, "GPU": 4}, {"resources.gpus": 0.5})
    assert allocation.fit_gpu_share(1, 500 * GIB).gpus == 0.5
    assert allocation.gpu_capacity.pack_memory == 40 * GIB


def test_reads_node_types_from_environment(monkeypatch):
    monkeypatch.setenv("RAY_FAIR_NODE_TYPES", "{gpu: {resources: {GPU: 1}, max_workers: 2}}")
    assert read_scalable_nodes() == [{"GPU": 1}] * 2
    monkeypatch.setenv("RAY_FAIR_NODE_TYPES", "8")
    with pytest.raises(InputError, match="RAY_FAIR_NODE_TYPES must give"):
        read_scalable_nodes()
