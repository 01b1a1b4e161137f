"""Write to MLflow in order on one background thread, so that no worker waits for the server."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray_fair.core.errors import InputError, RunError
from ray_fair.core.paths import redact_credentials

log = logging.getLogger("ray_fair")
_POLL_INTERVAL_SECONDS = 2
_FLUSH_TIMEOUT_SECONDS = 120
_MAX_ATTEMPTS = 2
"""A write can fail just before the server becomes available, so it is attempted twice."""


class AsyncWriter:
    """A queue of idempotent writes, which blocks while the server is unavailable."""

    def __init__(self, is_server_available: Callable[[], bool]) -> None:
        self._is_server_available = is_server_available
        self._executor = ThreadPoolExecutor(1)
        self._deadline = math.inf
        self._first_error: Exception | None = None
        self.is_blocked = False

    def submit_write(self, action: Callable[..., None], *arguments: Any) -> None:
        """Enqueue the call `action(*arguments)`."""
        self._executor.submit(self._run_with_retries, action, *arguments)

    def flush_writes(self) -> None:
        """Wait for all writes, and raise `RunError` or `InputError` if one failed."""
        self.stop_thread(_FLUSH_TIMEOUT_SECONDS)
        if isinstance(self._first_error, InputError | RunError):
            raise self._first_error
        if error := self._first_error:
            raise RunError(
                "The results are stored, but MLflow did not record them all: "
                f"{redact_credentials(str(error))}\nRun the same command again to record them."
            ) from error

    def stop_thread(self, timeout_seconds: float = 0) -> None:
        """Run the queued writes, waiting at most `timeout_seconds` for an unavailable server."""
        self._deadline = time.monotonic() + timeout_seconds
        self._executor.shutdown()

    def _run_with_retries(self, action: Callable[..., None], *arguments: Any) -> None:
        failure_count = 0
        while not self.is_blocked:
            try:
                action(*arguments)
                return
            except Exception as error:
                if self._is_server_available():
                    failure_count += 1
                else:
                    self._wait_for_server()
                if failure_count == _MAX_ATTEMPTS or self.is_blocked:
                    self._first_error = self._first_error or error
                    return

    def _wait_for_server(self) -> None:
        log.warning("MLflow is not responding. Training continues, and is recorded later.")
        self.is_blocked = True
        while self.is_blocked and time.monotonic() < self._deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            self.is_blocked = not self._is_server_available()
