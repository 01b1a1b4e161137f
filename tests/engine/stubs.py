"""Stub stages and runs that count their attempts and inject faults. Workers import them by name.

A `fault` is `raise`, `crash`, `crash_once`, `exhaust_memory`, `hang`, `diverge` or `barrier`. With
the suffix ` when packed`, the fault occurs only in a pack of two or more members.
"""

import os
import pkgutil
import signal
import time
import uuid
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from ray_fair.core.errors import RunError
from ray_fair.core.stages import RunOutput, Stage, StageOutput, TrainingStage, compute_digest
from ray_fair.engine.worker import Worker
from ray_fair.spaces.plan import Run


def create_stub_stage(name, directory, fault=None, **parents):
    return Stage(
        name=name,
        entry=f"{__name__}:compute_stage",
        version=1,
        settings={"name": name, "fault": fault},
        hints={"directory": str(directory)},
        parents=parents,
    )


def create_packed_stage(name, directory, fault=None, **parents):
    stage = create_stub_stage(name, directory, fault, **parents)
    return replace(stage, entry=f"{__name__}:compute_pack", pack="all", pack_size=4)


def create_stub_run(name, directory, fault=None, seed=1, **parents):
    training = TrainingStage(
        name="stub",
        entry=f"{__name__}:train_pack",
        version=1,
        settings={"name": name, "fault": fault, "seed": seed},
        hints={"directory": str(directory)},
        parents=parents,
        split=seed,
        pack="all",
        pack_size=4,
    )
    values = {"dataset": "small", "protocol": "strict", "model": "stub", "model.name": name}
    return Run(
        values=values,
        seed=seed,
        name=name,
        configuration_key=compute_digest(values),
        data_checksum="small",
        training=training,
    )


def count_attempts(directory, name):
    return len(list(Path(directory).glob(f"{name}.*")))


def _record_attempt_and_inject_fault(name, fault, directory):
    Path(directory, f"{name}.{uuid.uuid4().hex}").touch()
    if fault == "exhaust_memory":
        buffers = []
        while len(buffers) < 80:
            buffers.append(np.ones(2**26, np.uint8))
            time.sleep(0.05)
        raise ValueError("Ray's memory monitor did not stop an allocation of 5 GiB")
    if fault == "hang":
        time.sleep(600)
    if fault == "raise":
        raise ValueError(f"{name} is broken")
    if fault == "crash" or (fault == "crash_once" and count_attempts(directory, name) == 1):
        os.kill(os.getpid(), signal.SIGKILL)


def compute_stage(context, name, fault, directory, **parents):
    _record_attempt_and_inject_fault(name, fault, directory)
    return StageOutput(
        {"depth": 1 + sum(parent.arrays["depth"] for parent in parents.values()) + np.zeros(1)}
    )


def _inject_pack_faults(pack):
    for member in pack:
        fault = member["fault"]
        if fault and fault.endswith(" when packed"):
            fault = fault.removesuffix(" when packed") if len(pack) > 1 else None
        _record_attempt_and_inject_fault(member["name"], fault, member["directory"])
    if pack[0]["fault"] == "barrier":
        _wait_for_second_pack(pack[0]["directory"], f"barrier_{'stage' in pack[0]}")


def _wait_for_second_pack(directory, barrier_name, timeout_seconds=120):
    _record_attempt_and_inject_fault(barrier_name, None, directory)
    deadline = time.monotonic() + timeout_seconds
    while count_attempts(directory, barrier_name) < 2:
        assert time.monotonic() < deadline, "no second pack ran at the same time"
        time.sleep(0.05)


def _get_pack_metrics(pack):
    metrics = {"pack_size": len(pack)}
    if gpu_index := os.environ.get("CUDA_VISIBLE_DEVICES"):
        metrics["gpu_index"] = int(gpu_index)
    return metrics


def compute_pack(context, pack):
    _inject_pack_faults(pack)
    output = StageOutput({"depth": np.ones(1)}, _get_pack_metrics(pack))
    return [RunError("it diverged") if member["fault"] == "diverge" else output for member in pack]


def train_pack(context, pack):
    _inject_pack_faults(pack)
    return [
        RunOutput(
            metrics={
                "val_accuracy": 1 / len(pack),
                "depth": member["stage"].arrays["depth"][0] if "stage" in member else 0,
                **_get_pack_metrics(pack),
            }
        )
        for member in pack
    ]


class StubWorker(Worker):
    """A worker that does not import torch, which no stub needs."""

    def _configure_process(self):
        return nullcontext({})


class FakeGpuWorker(StubWorker):
    """A worker that reports 100 GiB for a GPU that is only declared to Ray."""

    def get_gpu_memory(self):
        assert os.environ["CUDA_VISIBLE_DEVICES"]
        return 100 * 2**30


def crash_after_first_checkpoint(context, directory, entry, **arguments):
    """Run the fine-tuning function `entry`, and kill rank 0 once, after its first checkpoint."""
    import torch

    _record_attempt_and_inject_fault(
        "fresh" if context.load_checkpoint() is None else "resumed", None, directory
    )
    listening_sockets = [
        connection
        for connection in psutil.Process().net_connections()
        if connection.status == "LISTEN"
    ]
    assert all("127.0.0.1" in connection.laddr.ip for connection in listening_sockets), (
        listening_sockets
    )
    save_checkpoint = context.save_checkpoint

    def save_checkpoint_and_crash(state):
        save_checkpoint(state)
        if torch.distributed.get_rank() == 0 and not count_attempts(directory, "killed"):
            _record_attempt_and_inject_fault("killed", "crash", directory)

    context.save_checkpoint = save_checkpoint_and_crash
    return pkgutil.resolve_name(entry)(context, **arguments)
