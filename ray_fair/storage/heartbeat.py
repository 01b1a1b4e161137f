"""Sweep heartbeats: written to the store every 3 seconds, stale after 60 seconds."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray_fair.core.errors import StoreError
from ray_fair.storage.filesystem import StoreFiles

_HEARTBEAT_INTERVAL_SECONDS = 3
_STALE_AFTER_SECONDS = 60


@contextmanager
def start_heartbeat(files: StoreFiles) -> Iterator[set[str]]:
    """Write a heartbeat to `files` periodically, and remove it when the block ends.

    Yields:
        A set, in which the caller keeps the keys of the running stages and runs.
    """
    name = f"live/{uuid.uuid4().hex}.json"
    active_keys: set[str] = set()
    stop_event = threading.Event()

    def write_heartbeats() -> None:
        # A store failure is reported by the stage or run that it affects.
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(StoreError):
                files.write_json(name, {"time": time.time(), "running": list(active_keys.copy())})
        with suppress(StoreError):
            files.remove_file(name)

    thread = threading.Thread(target=write_heartbeats, daemon=True)
    thread.start()
    try:
        yield active_keys
    finally:
        stop_event.set()
        thread.join(_HEARTBEAT_INTERVAL_SECONDS)


def read_running_keys(files: StoreFiles) -> set[str]:
    """Return the keys of the stages and runs in all heartbeats that are not stale."""
    names = [name for name in files.list_file_sizes("live") if name.endswith(".json")]
    heartbeats = [files.read_json(f"live/{name}") for name in names]
    return {
        key
        for heartbeat in heartbeats
        if heartbeat and time.time() - heartbeat["time"] < _STALE_AFTER_SECONDS
        for key in heartbeat["running"]
    }
