import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from ray_fair.cli import main
from ray_fair.core.paths import Paths

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent

# Set before Ray is imported. Tests never reach a developer's own cluster, token or tracker.
# The directory is in /tmp because socket paths must be short.
_TEMPORARY_DIRECTORY = Path(tempfile.mkdtemp(prefix="rf", dir="/tmp"))
for _name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_FAIR_STORE", "MLFLOW_TRACKING_URI"):
    os.environ.pop(_name, None)
os.environ["RAY_FAIR_NODE_TYPES"] = "{}"
(_TEMPORARY_DIRECTORY / "token").write_text(os.urandom(32).hex())
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "RAY_TMPDIR": str(_TEMPORARY_DIRECTORY),
    "RAY_AUTH_TOKEN_PATH": str(_TEMPORARY_DIRECTORY / "token"),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_FAIR_HOME": str(_TEMPORARY_DIRECTORY / "home"),
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
}


def pytest_unconfigure():
    shutil.rmtree(_TEMPORARY_DIRECTORY, ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use the shared cluster, and run them first, over one connection."""
    items.sort(key=lambda item: "cluster" not in item.fixturenames)
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("ray")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return value


@contextmanager
def start_process(command, **options):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    process = subprocess.Popen(
        [str(part) for part in command],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def start_ray_head(*options):
    """Start a Ray head node on loopback, and yield its address."""
    port = find_free_port()
    # Each head needs ports of its own, since several run at once.
    options = (*options, f"--port={port}", f"--dashboard-agent-listen-port={find_free_port()}")
    options += ("--min-worker-port=0", "--max-worker-port=0")
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        start_process(
            ["ray", "start", "--head", "--block", *options],
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        ),
    ):
        wait_until(lambda: "Ray runtime started" in Path(log.name).read_text())
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="session")
def _two_cpu_head():
    with start_ray_head("--num-cpus=2", "--num-gpus=0", "--include-dashboard=false") as address:
        yield address
        disconnect_from_ray()


@pytest.fixture
def cluster(_two_cpu_head, monkeypatch):
    """Connect to the shared head. Consecutive tests reuse the connection and its idle workers."""
    from ray_fair.engine.ray.cluster import open_connection

    monkeypatch.setenv("RAY_ADDRESS", _two_cpu_head)
    open_connection()


@pytest.fixture(autouse=True)
def _disconnect_unless_cluster(request):
    if "cluster" not in request.fixturenames:
        disconnect_from_ray()


def disconnect_from_ray():
    if "ray" in sys.modules:
        from ray_fair.engine.ray.cluster import close_connection

        close_connection()


@pytest.fixture
def local_sweep(monkeypatch):
    """Make grids and searches compute their packs in this process, without Ray."""
    from ray_fair.engine import executor
    from ray_fair.engine.ray import scheduler, tune
    from tests import in_process

    monkeypatch.setattr(executor, "connect_to_cluster", in_process.connect_to_cluster)
    monkeypatch.setattr(scheduler, "compute_stages", in_process.compute_stages)
    monkeypatch.setattr(tune, "train_packs", in_process.train_packs)


@pytest.fixture(scope="session")
def _empty_database():
    """Creating MLflow's tables takes seconds, so most tests start from a copy."""
    from ray_fair.tracking.client import Tracker

    paths = Paths.resolve(_TEMPORARY_DIRECTORY / "empty")
    Tracker(paths)
    return paths.home / "mlflow.db"


@pytest.fixture
def paths(_empty_database, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_FAIR_HOME", str(tmp_path / "home"))
    resolved = Paths.resolve()
    shutil.copy(_empty_database, resolved.home)
    return resolved


@dataclass
class CliResult:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(paths, capfd):
    def run_command(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return CliResult(status, *capfd.readouterr())

    return run_command


@pytest.fixture
def write_space(tmp_path):
    """A function that writes `study.yaml`: a tiny GCN space with the given keys and sections."""

    def write_file(keys=(), **sections):
        defaults = {"dataset": "synthetic_social", "dataset.nodes?": 200, "dataset.features?": 8}
        space = {**defaults, "model": "gcn", "model.epochs": 5, "model.hidden?": 8, **dict(keys)}
        path = tmp_path / "study.yaml"
        path.write_text(yaml.safe_dump({"space": space, **sections}, sort_keys=False))
        return str(path)

    return write_file
