"""Replacements for the Ray backend that compute a sweep's packs in the test's own process."""

from contextlib import contextmanager

from ray_fair.engine.ray.allocation import Allocation, Allocations
from ray_fair.engine.worker import get_parent_failure
from ray_fair.spaces.packs import build_pack_graph


@contextmanager
def connect_to_cluster(resources, *_):
    allocation = Allocation(cpu_count=resources.cpus, gpus=0, worker_count=1, slot_count=1)
    yield Allocations(allocation, allocation)


def compute_stages(packs, worker, allocations, on_running):
    graph, failures = build_pack_graph(packs), {}
    while graph.is_active():
        for index in graph.get_ready():
            for stage in packs[index]:
                on_running(stage)
                if reason := get_parent_failure(stage, failures):
                    failures[stage.key] = reason
            if unblocked := [stage for stage in packs[index] if stage.key not in failures]:
                failures |= worker.compute_with_bisection(unblocked)
            graph.done(index)
            yield from ((stage, failures.get(stage.key)) for stage in packs[index])


def train_packs(packs, worker, allocation, on_start, on_end):
    for pack in packs:
        on_start(pack)
        worker.train_with_bisection(pack)
        on_end(pack)
