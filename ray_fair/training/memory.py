"""Settings of glibc's allocator that avoid page faults when large CPU tensors are reallocated."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_MAX_MMAP_THRESHOLD = 32 << 20
_MAX_TRIM_THRESHOLD = 2**31 - 1
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def raise_malloc_thresholds() -> None:
    """Make glibc reuse freed blocks of up to 32 MiB instead of unmapping them.

    These are the highest thresholds that glibc's own dynamic adjustment reaches. They apply to the
    whole process. With another C library, this does nothing.
    """
    if _IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed blocks of any size inside the `with` statement.

    The page faults of a newly mapped tensor cost ten times as much as an elementwise operation on
    it. On exit, free memory is returned to the operating system, and the thresholds are those of
    `raise_malloc_thresholds`.
    """
    if not _IS_GLIBC:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_TRIM_THRESHOLD)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        raise_malloc_thresholds()
        libc.malloc_trim(0)
