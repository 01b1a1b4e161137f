"""Check, before any work starts, that the other nodes can read and write the driver's store."""

import logging
import socket
import uuid

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_fair.core.errors import InputError, StoreError
from ray_fair.engine.ray.allocation import Allocation
from ray_fair.storage.filesystem import StoreFiles
from ray_fair.storage.store import Store

log = logging.getLogger("ray_fair")


def check_store_access(store: Store, allocation: Allocation) -> None:
    """Probe `store` from each live worker node or, without any, from the first one to start.

    Raises:
        InputError: If a node cannot import ray_fair, or cannot read or write the store.
    """
    probe_name = f"live/{uuid.uuid4().hex}.probe"
    # The affinity is soft, so that losing a node during the check does not fail the sweep.
    task_options: list[dict[str, object]] = [
        {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=True)}
        for node_id in allocation.remote_node_ids
    ]
    if not task_options:
        log.info("Waiting for the first worker node, to check its access to the store.")
        task_options = [{"num_cpus": allocation.cpu_count, "num_gpus": allocation.gpus}]
    try:
        store.files.write_json(probe_name, True)
    except StoreError as error:
        raise InputError(str(error)) from None
    try:
        tasks = [_probe_store.options(**options) for options in task_options]
        results = ray.get([task.remote(store.location, probe_name) for task in tasks])
    except RayTaskError as error:
        last_line = str(error).strip().splitlines()[-1]
        raise InputError(
            f"A worker cannot run ray_fair: {last_line}. Install the same version on every node."
        ) from None
    finally:
        store.files.remove_file(probe_name)
    if messages := [message for message in results if message]:
        raise InputError(f"{len(messages)} of {len(results)} worker nodes failed. {messages[0]}")


@ray.remote
def _probe_store(location: str, probe_name: str) -> str | None:
    """Read the file `probe_name` and write another. Return an error message if either fails."""
    try:
        files = StoreFiles(location)
        if not files.read_json(probe_name):
            return (
                f"The store {location} on {socket.gethostname()} is not the driver's store. "
                "Set --store to a bucket, such as s3://BUCKET/store or gs://BUCKET/store, or to a "
                "directory that is mounted at the same path on every node."
            )
        reply_name = f"{probe_name}.{uuid.uuid4().hex}"
        files.write_json(reply_name, True)
        files.remove_file(reply_name)
    except (InputError, StoreError) as error:
        return str(error)
    return None
