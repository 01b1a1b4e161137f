"""Connect to a Ray cluster or start a private one, and verify that it can run the sweep."""

import gc
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ray_fair.core.errors import InputError, RunError
from ray_fair.core.paths import redact_credentials
from ray_fair.engine.ray.allocation import (
    Allocation,
    Allocations,
    ClusterNodes,
    NodeResources,
    allocate_resources,
    format_gpu_request,
)
from ray_fair.engine.ray.autoscaler import read_scalable_nodes
from ray_fair.engine.ray.watchdog import Watchdog
from ray_fair.spaces.keys import Resources

if TYPE_CHECKING:
    from ray_fair.engine.worker import Worker

log = logging.getLogger("ray_fair")

_PRIVATE_ADDRESS = "local"
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_SCHEDULER_EVENTS": "0",
    # With Tune's handler, `fit()` returns normally after Ctrl-C, as if every trial had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Tune's log files are unused, and after Ctrl-C its TensorBoard writer can hang at exit.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}
_PRIVATE_ENVIRONMENT = {
    # Despite its name, this variable also binds a Linux instance to the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise, setting a process's title overwrites the environment that the watchdog reads.
    "SPT_NOENV": "1",
}
_MAX_TEMP_DIRECTORY_BYTES = 35
"""A Unix socket path has at most 103 bytes on macOS, and Ray appends up to 68."""
_CONNECT_TIMEOUT_SECONDS = 10

_connection_cleanup = ExitStack()


@contextmanager
def connect_to_cluster(
    resources: Resources, create_worker: Callable[[Allocation], Worker]
) -> Iterator[Allocations]:
    """Connect to Ray for the duration of the block, and yield the allocations of a sweep.

    If this process is already connected, that connection is used and stays open.

    Args:
        resources: The requested device and resources.
        create_worker: Creates the `Worker` whose store and GPU are checked on the nodes.

    Raises:
        InputError: If the cluster is unreachable, cannot satisfy `resources`, or has a node that
            cannot access the store.
    """
    with ExitStack() as cleanup:
        if open_connection():
            cleanup.callback(close_connection)
        yield _create_verified_allocations(resources, _get_cluster_nodes(), create_worker)


def open_connection() -> bool:
    """Connect to the cluster at RAY_ADDRESS or, if that is unset, start a private instance.

    Returns:
        False if this process was already connected.
    """
    address = _get_address()
    is_private = address == _PRIVATE_ADDRESS
    for name, value in (_DRIVER_ENVIRONMENT | (_PRIVATE_ENVIRONMENT if is_private else {})).items():
        os.environ.setdefault(name, value)
    if not is_private:
        _validate_address(address)
    # Ray reads some of those variables at import.
    import ray

    if ray.is_initialized():
        return False
    try:
        if is_private:
            _shorten_temp_directory()
            watchdog = Watchdog()
            _connection_cleanup.callback(watchdog.close)
            with watchdog.track_subprocesses():
                _initialize_ray(address)
        else:
            _initialize_ray(address)
    except BaseException:
        close_connection()
        raise
    return True


def close_connection() -> None:
    """Disconnect from Ray, and stop the private instance if there is one."""
    import ray

    with _connection_cleanup:
        if ray.is_initialized():
            # Tune leaves object references in cycles. If the garbage collector frees one in another
            # thread during the shutdown, Ray exits the process.
            gc.collect()
            ray.shutdown()


def find_head_node_id(nodes: Mapping[str, NodeResources]) -> str:
    """Return the id of the head among `nodes`. Ray marks it only with a private resource."""
    return next(node_id for node_id, node in nodes.items() if "node:__internal_head__" in node)


def _get_address() -> str:
    return os.environ.get("RAY_ADDRESS") or _PRIVATE_ADDRESS


def _validate_address(address: str) -> None:
    """Raise `InputError` for an unusable `address`, which `ray.init` would retry for minutes."""
    setting = f"RAY_ADDRESS={redact_credentials(address)}"
    if "://" in address:
        raise InputError(
            f"{setting} is a dashboard or Ray Client URL, not the head's HOST:PORT. Submit the "
            "sweep with `ray job submit -- python -m ray_fair.sweep ...`, or unset RAY_ADDRESS to "
            "start a local Ray instance."
        )
    if address == "auto":
        return
    try:
        address_parts = urlsplit(f"//{address}")
        if not address_parts.hostname or address_parts.port is None:
            raise ValueError("expected HOST:PORT")
        socket.create_connection(
            (address_parts.hostname, address_parts.port), _CONNECT_TIMEOUT_SECONDS
        ).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot connect to a Ray cluster at {setting}: {error}. Start the cluster, or unset "
            "RAY_ADDRESS to start a local Ray instance."
        ) from None


def _shorten_temp_directory() -> None:
    """Move Ray's sockets and logs to /tmp if their paths would exceed the socket path limit."""
    directory = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    is_too_long = len(os.fsencode(directory)) > _MAX_TEMP_DIRECTORY_BYTES
    os.environ["RAY_TMPDIR"] = "/tmp" if is_too_long else directory


def _initialize_ray(address: str) -> None:
    import ray

    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises a plain Exception if its startup times out.
        reason = " ".join(str(error).split())
        if address == _PRIVATE_ADDRESS:
            raise RunError(
                f"Cannot start a local Ray instance: {reason.rstrip('.')}. Run the command again."
            ) from None
        raise InputError(
            f"Cannot connect to a Ray cluster at RAY_ADDRESS={address}: {reason}"
        ) from None


def _get_cluster_nodes() -> ClusterNodes:
    import ray

    live_nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return ClusterNodes(
        live=live_nodes,
        head_id=find_head_node_id(live_nodes),
        driver_id=ray.get_runtime_context().get_node_id(),
        scalable=[] if _get_address() == _PRIVATE_ADDRESS else read_scalable_nodes(),
    )


def _create_verified_allocations(
    resources: Resources, cluster: ClusterNodes, create_worker: Callable[[Allocation], Worker]
) -> Allocations:
    from ray_fair.engine.ray.gpu_memory import query_gpu_memory
    from ray_fair.engine.ray.store_check import check_store_access

    allocations = allocate_resources(resources, cluster)
    allocation = allocations.default
    worker = create_worker(allocation)
    if allocation.is_distributed:
        check_store_access(worker.store, allocation)
    if not allocation.gpus:
        return allocations
    try:
        gpu_memory = query_gpu_memory(worker)
    except RunError as error:
        # Ray also lists GPUs that torch cannot use with CUDA, such as Apple's.
        if resources.device == "cuda" or resources.gpus:
            setting = format_gpu_request(resources)
            raise InputError(
                f"{setting} asks for a GPU, but {error}. Install a torch build that supports the "
                f"GPU and its driver, or remove {setting}."
            ) from None
        log.warning(f"Using CPUs: Ray reports a GPU, but {error}.")
        return allocate_resources(resources.model_copy(update={"device": "cpu"}), cluster)
    return replace(allocations, default=replace(allocation, gpu_memory=gpu_memory))
