"""Starting, reusing and interrupting Ray, and the private Ray APIs that the engine uses."""

import inspect
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from ray_fair.core.errors import InputError
from ray_fair.engine.ray.cluster import connect_to_cluster, find_head_node_id, open_connection
from ray_fair.engine.worker import Worker
from ray_fair.spaces.keys import Resources
from ray_fair.storage.store import Store
from tests.conftest import start_process, wait_until
from tests.engine import stubs

BUSY_DRIVER_SCRIPT = """
import pathlib, time
from ray_fair.engine.ray.cluster import open_connection
open_connection()
import ray

@ray.remote
def sleep_forever(path):
    path.touch()
    time.sleep(3600)

ray.get(sleep_forever.remote(pathlib.Path("started").resolve()))
"""


class SleepingWorker(Worker):
    """Creates a file named after its process id, and never finishes its stage."""

    def compute_with_bisection(self, pack):
        Path(self.store.location, f"{os.getpid()}.pid").touch()
        time.sleep(3600)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def get_record_statuses(database_path):
    with closing(sqlite3.connect(database_path, timeout=60)) as connection:
        return [status for (status,) in connection.execute("select status from runs")]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{port}", "Connection refused"),
        ("127.0.0.1", "HOST:PORT"),
        ("127.0.0.1:port", "Cannot connect"),
        ("http://user:hunter2@127.0.0.1:{port}", "ray job submit"),
        ("ray://127.0.0.1:{port}", "ray job submit"),
    ],
)
def test_rejects_unusable_address(address, message, monkeypatch):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address.format(port=bound_socket.getsockname()[1]))
        with pytest.raises(InputError, match=message) as error:
            open_connection()
    assert "hunter2" not in str(error.value)


def test_existing_connection_is_reused_and_identifies_head(cluster, tmp_path):
    import ray

    def create_worker(allocation):
        return Worker(Store(str(tmp_path)), allocation.device)

    with connect_to_cluster(Resources(), create_worker):
        context = ray.get_runtime_context()
        job_id = context.get_job_id()
        with connect_to_cluster(Resources(), create_worker):
            assert ray.get_runtime_context().get_job_id() == job_id
        nodes = {"worker": {"CPU": 1}} | {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        assert find_head_node_id(nodes) == context.get_node_id()


def test_interrupt_cancels_running_stage(cluster, tmp_path):
    from ray_fair.engine.ray.scheduler import compute_stages

    worker, processes = SleepingWorker(Store(str(tmp_path)), "cpu"), []

    def interrupt_if_stage_started(_):
        processes.extend(psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid"))
        if processes:
            raise KeyboardInterrupt

    packs = [[stubs.create_stub_stage("stage", tmp_path)]]
    with (
        connect_to_cluster(Resources(), lambda _: worker) as allocations,
        pytest.raises(KeyboardInterrupt),
    ):
        list(compute_stages(packs, worker, allocations, interrupt_if_stage_started))
    (process,) = processes
    wait_until(lambda: not is_running(process), timeout_seconds=20)


def test_tune_patch_is_required_and_converts_out_of_memory_error():
    from ray.air.execution._internal.actor_manager import RayActorManager
    from ray.exceptions import OutOfMemoryError, RayActorError

    from ray_fair.engine.ray.tune import patch_out_of_memory_handling

    assert "self._actor_task_failed(" in inspect.getsource(RayActorManager)
    task = Mock()
    arguments = {"tracked_actor_task": task, "exception": OutOfMemoryError("low on memory")}
    with patch_out_of_memory_handling():
        RayActorManager._actor_task_failed(Mock(), **arguments)
    assert isinstance(task._on_error.call_args.args[1], RayActorError)
    with pytest.raises(RuntimeError, match="unexpected exception"):
        RayActorManager._actor_task_failed(Mock(), **arguments)


@pytest.mark.ray
def test_no_ray_process_survives_killed_driver(tmp_path):
    with start_process([sys.executable, "-c", BUSY_DRIVER_SCRIPT], cwd=tmp_path) as driver:
        wait_until(lambda: (tmp_path / "started").exists() or driver.poll() is not None, 300)
        descendants = psutil.Process(driver.pid).children(recursive=True)
        assert any("raylet" in process.name() for process in descendants)
        driver.kill()
    wait_until(lambda: not any(map(is_running, descendants)), timeout_seconds=20)


@pytest.mark.ray
def test_interrupted_fine_tuning_closes_records_with_long_tmpdir(paths, tmp_path):
    space_path, log_path = tmp_path / "study.yaml", tmp_path / "stderr.log"
    space_path.write_text(
        "space: {dataset: synthetic_text, dataset.nodes: 100, encoder: simteg, encoder.lm: tiny,"
        " encoder.epochs: 10000, decoder: head, device: cpu}"
    )
    temp_directory = tmp_path / ("scratch_of_a_batch_job_" * 3)
    temp_directory.mkdir()
    environment = os.environ | {"TMPDIR": str(temp_directory)}
    del environment["RAY_TMPDIR"]
    database_path = paths.home / "mlflow.db"
    with (
        log_path.open("w") as log,
        start_process(
            ["ray-fair", "sweep", space_path],
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        ) as driver,
    ):
        wait_until(lambda: get_record_statuses(database_path) or driver.poll() is not None, 360)
        assert get_record_statuses(database_path) == ["RUNNING"], log_path.read_text()
        assert list(paths.home.glob("store/stages/*.curves.json")), "training has not started"
        descendants = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(timeout=120) == 130, log_path.read_text()
    assert log_path.read_text().splitlines()[-1].startswith("Interrupted.")
    assert "Traceback" not in log_path.read_text()
    assert "RUNNING" not in get_record_statuses(database_path)
    wait_until(lambda: not any(map(is_running, descendants)), timeout_seconds=20)
