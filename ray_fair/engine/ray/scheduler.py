"""Schedule packs of stages on Ray, each as soon as the parents of its members are stored.

Only the driver waits for dependencies, so no stage holds resources while it is blocked. Runs start
after the last stage, so Tune and Train never compete for resources.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from ray_fair.core.stages import Stage
from ray_fair.engine.ray.stage_runner import StageFailures, StageRunner
from ray_fair.engine.worker import Worker, get_parent_failure
from ray_fair.spaces.packs import build_pack_graph, estimate_device_memory, estimate_seconds

if TYPE_CHECKING:
    from ray_fair.engine.ray.allocation import Allocation, Allocations

RETRY_COUNT = 3
"""The retry count for a lost process or node. A method's exception is not retried."""
_POLL_INTERVAL_SECONDS = 2
_CANCEL_TIMEOUT_SECONDS = 10


def compute_stages(
    packs: Sequence[Sequence[Stage]],
    worker: Worker,
    allocations: Allocations,
    on_running: Callable[[Stage], None],
) -> Iterator[tuple[Stage, str | None]]:
    """Compute `packs` in dependency order. Closing the generator cancels the running packs.

    Args:
        packs: The stages to compute.
        worker: Computes and stores them in Ray's worker processes.
        allocations: The resources of each task.
        on_running: Called with each stage when it starts, and periodically while it runs.

    Yields:
        Each stage when it ends, with an error message if it or one of its ancestors failed.
    """
    graph, runner = build_pack_graph(packs), StageRunner(worker, RETRY_COUNT)
    completion_queue: queue.SimpleQueue[tuple[int, StageFailures]] = queue.SimpleQueue()
    failures: StageFailures = {}
    estimated_seconds = [estimate_seconds(pack) for pack in packs]
    ready_indices: list[int] = []
    running_allocations: dict[int, Allocation] = {}
    threads: dict[int, threading.Thread] = {}

    def get_allocation(index: int) -> Allocation:
        allocation = allocations.get_for_stage(packs[index][0])
        device_memory = estimate_device_memory(packs[index])
        return allocation.fit_gpu_share(
            len(ready_indices) + len(running_allocations), device_memory
        )

    def has_capacity(index: int) -> bool:
        candidates = running_allocations | {index: get_allocation(index)}
        fine_tuning_indices = {
            other_index for other_index in candidates if packs[other_index][0].fine_tunes
        }
        load = sum(
            Fraction(
                allocation.worker_count if other_index in fine_tuning_indices else 1,
                allocation.slot_count,
            )
            for other_index, allocation in candidates.items()
        )
        return load <= 1 and len(fine_tuning_indices) <= candidates[index].max_fine_tuning_count

    def run_pack(index: int, allocation: Allocation) -> None:
        inherited_failures = _get_inherited_failures(packs[index], failures)
        unblocked_stages = [stage for stage in packs[index] if stage.key not in inherited_failures]
        completion_queue.put(
            (index, inherited_failures | runner.run_pack(unblocked_stages, allocation))
        )

    def start_next_pack() -> None:
        allocation = get_allocation(ready_indices[0])
        index = ready_indices.pop(0)
        running_allocations[index] = allocation
        threads[index] = threading.Thread(target=run_pack, args=(index, allocation), daemon=True)
        threads[index].start()
        report_running_stages(index)

    def report_running_stages(index: int) -> None:
        for stage in packs[index]:
            on_running(stage)

    try:
        while graph.is_active():
            ready_indices += graph.get_ready()
            # Longest first, which minimizes the idle time at the end.
            ready_indices.sort(key=lambda index: -estimated_seconds[index])
            while ready_indices and has_capacity(ready_indices[0]):
                start_next_pack()
            try:
                index, pack_failures = completion_queue.get(timeout=_POLL_INTERVAL_SECONDS)
            except queue.Empty:
                for index in running_allocations:
                    report_running_stages(index)
                continue
            failures.update(pack_failures)
            del running_allocations[index], threads[index]
            graph.done(index)
            for stage in packs[index]:
                yield stage, pack_failures.get(stage.key)
    finally:
        # Ray exits the process if a thread is inside one of its calls during `ray.shutdown`.
        runner.cancel()
        for thread in threads.values():
            if thread.is_alive():
                thread.join(_CANCEL_TIMEOUT_SECONDS)


def _get_inherited_failures(pack: Sequence[Stage], failures: Mapping[str, str]) -> StageFailures:
    messages = {stage.key: get_parent_failure(stage, failures) for stage in pack}
    return {key: message for key, message in messages.items() if message}
