"""Check that torch can use the cluster's GPUs, and query their memory, which Ray does not list."""

import logging
from typing import Any

import ray
from ray.exceptions import RayError

from ray_fair.core.errors import RunError
from ray_fair.engine.worker import Worker

log = logging.getLogger("ray_fair")
_GPU_TYPE_PREFIX = "accelerator_type:"
_PROBE_GPU_FRACTION = 0.001


def query_gpu_memory(worker: Worker) -> int:
    """Return the total memory, in bytes, of the smallest type of GPU among the live nodes.

    If no node has a GPU, wait for the autoscaler to add one. The result is the total and not
    the free memory, so that a resumed sweep forms the same packs.

    Raises:
        RunError: If torch cannot use one of the GPU types. The message is a clause with the cause.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(node.get("GPU") for node in nodes):
        log.info("Waiting for the first GPU node, to size packs for its memory.")
    gpu_types = {name for node in nodes for name in node if name.startswith(_GPU_TYPE_PREFIX)}
    requests = [{name: _PROBE_GPU_FRACTION} for name in gpu_types] or [{}]
    probes = [_get_gpu_memory.options(resources=request).remote(worker) for request in requests]
    try:
        results: list[Any] = ray.get(probes)
    except RayError as error:
        last_line = str(error).strip().splitlines()[-1]
        raise RunError(f"the task that checks the GPU failed ({last_line})") from None
    for result in results:
        if isinstance(result, str):
            raise RunError(result)
    return min(results)


@ray.remote(num_cpus=0, num_gpus=_PROBE_GPU_FRACTION, max_calls=1)
def _get_gpu_memory(worker: Worker) -> int | str:
    """Return the GPU's memory in bytes, or the reason that torch cannot use it."""
    try:
        return worker.get_gpu_memory()
    except RunError as error:
        return str(error)
