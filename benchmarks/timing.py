"""Timers: CPU seconds on one thread, or wall-clock seconds once CUDA is initialized."""

import time

import torch


def measure_seconds(function, repeat_count=1, *, warm_up=True):
    """Return the minimum duration in seconds of `repeat_count` calls of `function`.

    On a GPU, `warm_up` adds one call, because the first call loads kernels.
    """
    torch.set_num_threads(1)
    uses_gpu, call_seconds = torch.cuda.is_initialized(), []
    read_clock = _read_synchronized_clock if uses_gpu else time.process_time
    for _ in range(repeat_count + 1 if uses_gpu and warm_up else repeat_count):
        start_seconds = read_clock()
        function()
        call_seconds.append(read_clock() - start_seconds)
    return min(call_seconds)


def _read_synchronized_clock():
    torch.cuda.synchronize()
    return time.perf_counter()
