"""Stub stages for `benchmarks.scheduling`: they sleep, and record the interval and the GPU."""

import os
import time
from contextlib import nullcontext

from ray_fair.core.stages import RunOutput, StageOutput
from ray_fair.engine.worker import Worker


class SleepingWorker(Worker):
    def _configure_process(self):
        """Skip initializing torch, since the GPUs are only declared."""
        return nullcontext({})

    def get_gpu_memory(self):
        return 80 * 2**30


def _record_sleep_interval(seconds):
    start_time = time.time()
    time.sleep(seconds)
    return {"start": start_time, "end": time.time(), "gpu": int(os.environ["CUDA_VISIBLE_DEVICES"])}


def compute_stage(context, seconds):
    return StageOutput({}, _record_sleep_interval(seconds))


def train_pack(context, pack):
    return [RunOutput(metrics=_record_sleep_interval(run["seconds"])) for run in pack]
