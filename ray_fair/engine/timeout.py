"""Enforce `resources.timeout` on a computation in the main thread."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from ray_fair.core.errors import InputError, RunError
from ray_fair.plugins.packages import is_importing_library

_RETRY_INTERVAL_SECONDS = 1
"""The signal repeats, since a library may be importing or the code may catch the exception."""


class RunTimeout(BaseException):
    """Not an `Exception`, so that `except Exception` in a user's code does not catch it."""


@contextmanager
def enforce_timeout(seconds_per_member: float | None, member_count: int) -> Iterator[None]:
    """Interrupt the block after `seconds_per_member * member_count` seconds. None means no limit.

    Raises:
        RunError: If the timeout expires.
        InputError: If there is a timeout, and this is not the main thread.
    """
    if seconds_per_member is None:
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        raise InputError("resources.timeout requires that ray_fair is called in the main thread.")

    def raise_timeout(signal_number: int, frame: FrameType | None) -> None:
        # An interrupted import would leave the library unusable for later runs in this process.
        if not is_importing_library(frame):
            raise RunTimeout(f"The run exceeded resources.timeout={seconds_per_member:g} seconds.")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    seconds = seconds_per_member * member_count
    previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds, _RETRY_INTERVAL_SECONDS)
    try:
        yield
    except RunTimeout as error:
        raise RunError(str(error)) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)
