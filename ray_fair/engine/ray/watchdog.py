"""Kill the processes of a private Ray instance when the driver exits, even by SIGKILL.

The kernel kills the driver's direct children, but the raylet's two agents then block on the dead
GCS server. The watchdog process runs this file as a script, so it must not import ray_fair.
"""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_INSTANCE_VARIABLE = "RAY_FAIR_INSTANCE_ID"


class Watchdog:
    """A process that waits for the end of its stdin, a pipe that only the driver holds."""

    def __init__(self) -> None:
        self._instance_id = uuid.uuid4().hex
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self._instance_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # It must survive a signal to the driver's process group.
            start_new_session=True,
        )

    @contextmanager
    def track_subprocesses(self) -> Iterator[None]:
        """Mark the processes that the block starts, and their descendants, to be killed."""
        os.environ[_INSTANCE_VARIABLE] = self._instance_id
        try:
            yield
        finally:
            del os.environ[_INSTANCE_VARIABLE]

    def close(self) -> None:
        """Kill the marked processes that are still running."""
        self._process.communicate()


def _kill_marked_processes(instance_id: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_INSTANCE_VARIABLE) == instance_id:
                process.kill()


if __name__ == "__main__":
    sys.stdin.buffer.read()
    _kill_marked_processes(sys.argv[1])
