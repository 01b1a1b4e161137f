"""A `gs://` store, against an emulator on loopback."""

import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from ray_fair.core.errors import InputError, StoreError
from ray_fair.engine.worker import Worker
from ray_fair.storage import locations
from ray_fair.storage.filesystem import StoreFiles
from ray_fair.storage.store import Store
from tests.cluster_integration.services import is_port_open
from tests.conftest import find_free_port, start_process, wait_until
from tests.engine import stubs


@pytest.fixture(scope="module")
def emulator_address(tmp_path_factory):
    port = find_free_port()
    command = ["gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    command += ["--in-memory", "--default-bucket=studies"]
    directory = tmp_path_factory.mktemp("emulator")
    with start_process(command, cwd=directory, stderr=subprocess.DEVNULL):
        wait_until(lambda: is_port_open(port))
        yield f"127.0.0.1:{port}"


class MetadataHandler(BaseHTTPRequestHandler):
    """A mock of a GCE instance's metadata server that responds with `server.status`."""

    def do_GET(self):
        account = {"email": "test@example.com", "scopes": []}
        token = {"access_token": "test", "token_type": "Bearer", "expires_in": 3600}
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(account | token).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata_server(tmp_path, monkeypatch):
    """A mock metadata server on loopback, set as the client's only source of credentials."""
    with HTTPServer(("127.0.0.1", 0), MetadataHandler) as server:
        server.status = 200
        monkeypatch.setenv("GCE_METADATA_ROOT", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def location(emulator_address, metadata_server, tmp_path):
    return f"gs://studies/{tmp_path.name}?scheme=http&endpoint_override={emulator_address}"


def test_new_store_is_empty(location, tmp_path):
    files = StoreFiles(location, tmp_path)
    assert files.list_file_sizes("runs") == {}
    assert files.read_json("runs/absent.json") is None
    assert files.read_arrays("stages/absent.npz") is None
    assert not files.has_valid_arrays("stages/absent.npz")
    files.remove_file("runs/absent.json")


def test_files_are_written_replaced_and_removed(location, tmp_path):
    files = StoreFiles(location, tmp_path)
    for length in (1, 100_000):
        files.write_json("runs/a.json", {"length": length})
        files.write_arrays("stages/a.npz", {"values": np.arange(length)})
        assert files.read_json("runs/a.json") == {"length": length}
        assert files.read_arrays("stages/a.npz")["values"].tolist() == list(range(length))
    assert files.list_file_sizes("runs").keys() == {"a.json"}
    files.remove_file("runs/a.json")
    assert files.list_file_sizes("runs") == {}


def test_stage_and_run_are_stored_and_reused(location, tmp_path):
    store, stage = Store(location, tmp_path), stubs.create_stub_stage("stage", tmp_path)
    training = stubs.create_stub_run("run", tmp_path, stage=stage).training
    assert store.find_missing_stages([training]) == [stage]
    worker = Worker(store, "cpu")
    worker.compute_stage(stage)
    worker.train_pack([training])
    assert store.find_missing_stages([training]) == []
    assert store.read_finished_runs([training.key])[training.key].metrics["depth"] == 1


def test_absent_bucket_is_reported(location):
    with pytest.raises(StoreError, match="The bucket must exist"):
        StoreFiles(location.replace("studies", "absent")).write_json("runs/a.json", 1)


@pytest.mark.parametrize(
    ("metadata_status", "key_file"), [(404, None), (503, None), (200, "absent.json")]
)
def test_missing_credentials_fail_within_retry_limit(
    metadata_status, key_file, location, metadata_server, monkeypatch
):
    monkeypatch.setattr(locations, "_GCS_RETRY_LIMIT_SECONDS", 1)
    metadata_server.status = metadata_status
    if key_file:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    start_time = time.monotonic()
    with pytest.raises(InputError, match=r"no usable Google credentials.*GOOGLE_APPLICATION_CRED"):
        StoreFiles(location)
    assert time.monotonic() - start_time < 30
