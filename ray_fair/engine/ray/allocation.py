"""Compute the CPUs and GPUs of each Ray task, and reject requests that no node can satisfy."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import psutil

from ray_fair.core.errors import InputError
from ray_fair.core.stages import Stage
from ray_fair.spaces.keys import Resources
from ray_fair.spaces.packs import GpuCapacity

_MAX_PACKS_PER_GPU = 4
_USABLE_GPU_MEMORY_FRACTION = 0.8
"""The remainder covers each process's CUDA context and the allocator's fragmentation."""
_DRIVER_BYTES_PER_FINE_TUNING = 2**30
"""The memory of Ray Train's controller and auxiliary actors, which run on the driver's node."""

type NodeResources = Mapping[str, float]
"""A node's Ray resources, such as `{"CPU": 8, "GPU": 1}`."""


@dataclass(frozen=True)
class Allocation:
    """The resources of each trial, stage task and fine-tuning worker."""

    cpu_count: int
    gpus: float
    worker_count: int
    """The number of data-parallel workers of a fine-tuning stage."""
    slot_count: int
    """The number of concurrent tasks that fit in the cluster at its maximum size."""
    label_selector: Mapping[str, str] = field(default_factory=dict)
    """Restricts the nodes on which Ray schedules the tasks."""
    remote_node_ids: Sequence[str] = ()
    """The live nodes that have CPUs, except the driver's node."""
    is_autoscaling: bool = False
    memory: float = math.inf
    """The memory of the largest node in bytes, or infinity under an autoscaler."""
    max_fine_tuning_count: int = 1
    """The number of concurrent fine-tuning stages that fit in the driver node's memory."""
    gpu_count: int = 0
    """The number of GPUs in use when every slot is occupied."""
    gpu_memory: int = 0
    """The memory of one GPU in bytes, or 0 if unknown."""
    slot_count_by_packs_per_gpu: Mapping[int, int] = field(default_factory=dict)
    """The slot count for each allowed number of packs per GPU. Empty if `gpus` is fixed."""

    @property
    def is_distributed(self) -> bool:
        """Whether tasks can run on a node other than the driver's."""
        return bool(self.remote_node_ids) or self.is_autoscaling

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def gpu_capacity(self) -> GpuCapacity | None:
        if not self.gpus:
            return None
        pack_memory = int(_USABLE_GPU_MEMORY_FRACTION * self.gpus * self.gpu_memory)
        return GpuCapacity(gpu_count=self.gpu_count, pack_memory=pack_memory)

    def fit_gpu_share(self, pack_count: int, device_memory: int) -> Allocation:
        """Return the allocation for one of `pack_count` packs, which needs `device_memory` bytes.

        `gpus` is increased if the pack needs more memory, or if there are too few packs to occupy
        every GPU: Ray fills one GPU with fractional requests before it uses the next.
        """
        if not self.slot_count_by_packs_per_gpu:
            return self
        packs_per_gpu = max(self.slot_count_by_packs_per_gpu)
        if self.gpu_count > 1:
            packs_per_gpu = min(packs_per_gpu, pack_count // self.gpu_count)
        if self.gpu_memory and device_memory:
            usable_memory = _USABLE_GPU_MEMORY_FRACTION * self.gpu_memory
            packs_per_gpu = min(packs_per_gpu, int(usable_memory / device_memory))
        packs_per_gpu = max(1, packs_per_gpu)
        slot_count = self.slot_count_by_packs_per_gpu[packs_per_gpu]
        return replace(self, gpus=1 / packs_per_gpu, slot_count=slot_count)


@dataclass(frozen=True)
class Allocations:
    """The two allocations of a sweep."""

    default: Allocation
    """For runs, attacks and defenses."""
    language_model: Allocation
    """For stages that load a language model."""

    def get_for_stage(self, stage: Stage) -> Allocation:
        uses_language_model = stage.reads_language_model or stage.fine_tunes
        return self.language_model if uses_language_model else self.default


@dataclass(frozen=True)
class ClusterNodes:
    """The current and potential nodes of a Ray cluster."""

    live: Mapping[str, NodeResources]
    """By node id."""
    head_id: str
    driver_id: str
    scalable: Sequence[NodeResources] = ()
    """The worker nodes at the autoscaler's maximum size. Empty without an autoscaler."""


def allocate_resources(resources: Resources, cluster: ClusterNodes) -> Allocations:
    """Resolve the requested `resources` against the nodes of `cluster`.

    Raises:
        InputError: If the cluster cannot satisfy the request at its maximum size.
    """
    gpus = _resolve_gpus(resources, list(cluster.live.values()))
    nodes, label_selector = _select_nodes(resources, gpus, cluster)
    _validate_request(resources, gpus, nodes)
    cpu_count = resources.cpus
    driver_memory = cluster.live[cluster.driver_id].get("memory", 0)

    def create_allocation(gpu_fraction: float) -> Allocation:
        return Allocation(
            cpu_count=cpu_count,
            gpus=gpu_fraction,
            worker_count=resources.workers,
            slot_count=_count_slots(nodes, cpu_count, gpu_fraction),
            label_selector=label_selector,
            remote_node_ids=[
                node_id
                for node_id, node in cluster.live.items()
                if node_id != cluster.driver_id and node.get("CPU")
            ],
            is_autoscaling=bool(cluster.scalable),
            memory=_get_max_node_memory(cluster),
            max_fine_tuning_count=max(2, int(driver_memory / _DRIVER_BYTES_PER_FINE_TUNING)),
            gpu_count=_count_used_gpus(nodes, cpu_count, gpu_fraction),
        )

    default = create_allocation(gpus)
    if gpus and resources.gpus is None:
        # With few CPUs per GPU, small fractions would leave some GPUs without a pack.
        slot_count_by_packs_per_gpu = {
            packs_per_gpu: _count_slots(nodes, cpu_count, 1 / packs_per_gpu)
            for packs_per_gpu in range(1, _MAX_PACKS_PER_GPU + 1)
            if _count_used_gpus(nodes, cpu_count, 1 / packs_per_gpu) == default.gpu_count
        }
        default = replace(
            create_allocation(1 / max(slot_count_by_packs_per_gpu)),
            slot_count_by_packs_per_gpu=slot_count_by_packs_per_gpu,
        )
    return Allocations(default, create_allocation(_get_gpus_per_rank(resources, gpus)))


def format_gpu_request(resources: Resources) -> str:
    """Return the `KEY=VALUE` setting with which `resources` requests a GPU."""
    return "device=cuda" if resources.gpus is None else f"resources.gpus={resources.gpus:g}"


def _resolve_gpus(resources: Resources, live_nodes: Sequence[NodeResources]) -> float:
    """Return the GPUs per task. `device=auto` considers only the live nodes."""
    if resources.gpus is not None:
        return resources.gpus
    has_gpus = any(node.get("GPU") for node in live_nodes)
    return float(resources.device == "cuda" or (resources.device == "auto" and has_gpus))


def _get_gpus_per_rank(resources: Resources, gpus: float) -> float:
    """Return `gpus`, or 1 for data-parallel workers: NCCL fails if two ranks share a GPU."""
    return 1.0 if gpus and resources.workers > 1 else gpus


def _select_nodes(
    resources: Resources, gpus: float, cluster: ClusterNodes
) -> tuple[list[NodeResources], dict[str, str]]:
    """Return the nodes that may run tasks, and the label selector that matches them.

    The head is excluded, unless the sweep uses its GPUs or the request needs its resources.
    """
    head = cluster.live[cluster.head_id]
    if cluster.scalable:
        # An autoscaler scales by resources, so its head is excluded by giving it no CPUs.
        return [head, *cluster.scalable], {}
    worker_nodes = [node for node_id, node in cluster.live.items() if node_id != cluster.head_id]
    if worker_nodes and not (gpus and head.get("GPU")):
        with suppress(InputError):
            _validate_request(resources, gpus, worker_nodes)
            return worker_nodes, {"ray.io/node-id": f"!{cluster.head_id}"}
    return list(cluster.live.values()), {}


def _validate_request(resources: Resources, gpus: float, nodes: Sequence[NodeResources]) -> None:
    capacity_text = _describe_nodes(nodes)
    if gpus and not any(node.get("GPU") for node in nodes):
        setting = format_gpu_request(resources)
        raise InputError(
            f"{setting} asks for a GPU, but the cluster has {capacity_text}. "
            f"Add a GPU node, or remove {setting}."
        )
    slot_count = _count_slots(nodes, resources.cpus, _get_gpus_per_rank(resources, gpus))
    if not slot_count:
        raise InputError(
            f"resources.cpus={resources.cpus} asks for {resources.cpus} CPUs on one node, but the "
            f"cluster has {capacity_text}. Lower resources.cpus."
        )
    if resources.workers > slot_count:
        gpu_note = " with one whole GPU each" if gpus else ""
        raise InputError(
            f"resources.workers={resources.workers} asks for {resources.workers} concurrent "
            f"workers{gpu_note}, but the cluster has {capacity_text}, enough for {slot_count}. "
            "Lower resources.workers."
        )


def _get_max_node_memory(cluster: ClusterNodes) -> float:
    if cluster.scalable:
        return math.inf
    # Ray reports only the memory that was free when a node started.
    reported_bytes = (
        node.get("memory", 0) + node.get("object_store_memory", 0) for node in cluster.live.values()
    )
    return max(psutil.virtual_memory().total, *reported_bytes)


def _count_slots(nodes: Sequence[NodeResources], cpu_count: int, gpus: float) -> int:
    def count_node_slots(node: NodeResources) -> int:
        cpu_slot_count = int(node.get("CPU", 0)) // cpu_count
        return (
            min(cpu_slot_count, int(node.get("GPU", 0)) * int(1 / gpus)) if gpus else cpu_slot_count
        )

    return sum(map(count_node_slots, nodes))


def _count_used_gpus(nodes: Sequence[NodeResources], cpu_count: int, gpus: float) -> int:
    """Count the GPUs that have a task when every slot is occupied."""
    if not gpus:
        return 0
    return sum(math.ceil(_count_slots([node], cpu_count, gpus) / int(1 / gpus)) for node in nodes)


def _describe_nodes(nodes: Sequence[NodeResources]) -> str:
    cpu_count, gpu_count = (sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU"))
    noun = "node" if len(nodes) == 1 else "nodes"
    return f"{cpu_count:g} CPUs and {gpu_count:g} GPUs on {len(nodes)} {noun}"
