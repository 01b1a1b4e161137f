"""The allocator settings avoid the page faults of reallocated tensors."""

import platform
import resource

import pytest
import torch

from ray_fair.training.memory import raise_malloc_thresholds, retain_freed_memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def count_reallocation_faults(byte_count):
    """Return the fewest page faults among several allocations of `byte_count` bytes."""
    fault_counts = []
    for _ in range(12):
        start_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        torch.ones(byte_count, dtype=torch.uint8)
        fault_counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - start_count)
    return min(fault_counts)


def test_retain_freed_memory_reuses_blocks_above_the_mmap_threshold():
    with retain_freed_memory():
        assert count_reallocation_faults(40 << 20) < 10


def test_raise_malloc_thresholds_reuses_blocks_below_32_mib():
    raise_malloc_thresholds()
    assert count_reallocation_faults(8 << 20) < 10
