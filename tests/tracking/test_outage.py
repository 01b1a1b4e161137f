"""Asynchronous writes to a real database that is temporarily unreadable."""

import pytest

import ray_fair
from ray_fair.core.errors import RunError
from ray_fair.tracking import async_writer
from ray_fair.tracking.async_writer import AsyncWriter
from ray_fair.tracking.recorder import Recorder
from tests.conftest import wait_until
from tests.tracking.factories import make_result, make_run, search_records


@pytest.fixture
def outage(paths, space, monkeypatch):
    """A blocked writer with three queued runs, and a function that restores the database."""
    monkeypatch.setattr(async_writer, "_POLL_INTERVAL_SECONDS", 0.05)
    recorder = Recorder(paths, space)
    writer, database_path = AsyncWriter(recorder.is_server_available), paths.home / "mlflow.db"
    recorder.record_runs([(make_run(seed=1), make_result())])
    content = database_path.read_bytes()
    database_path.write_bytes(b"not a database" * 100)
    writer.submit_write(recorder.update_configurations)
    for seed in (1, 2, 3):
        writer.submit_write(recorder.record_runs, [(make_run(seed=seed), make_result())])
    writer.submit_write(recorder.update_configurations)
    wait_until(lambda: writer.is_blocked)
    yield writer, lambda: database_path.write_bytes(content)
    writer.stop_thread()


def test_writes_complete_after_recovery(outage, paths):
    writer, restore_database = outage
    restore_database()
    writer.flush_writes()
    assert ray_fair.load_results("study")["seed"].tolist() == [1, 2, 3]
    assert [r.data.metrics["seeds"] for r in search_records(paths, "configuration")] == [3]


def test_flush_writes_times_out(outage, monkeypatch):
    writer, _ = outage
    monkeypatch.setattr(async_writer, "_FLUSH_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(RunError, match="Run the same command again"):
        writer.flush_writes()


def test_failed_write_does_not_block_later_writes():
    writer, written_values = AsyncWriter(lambda: True), []
    writer.submit_write(int, "invalid")
    writer.submit_write(written_values.append, "valid")
    with pytest.raises(RunError, match="invalid"):
        writer.flush_writes()
    assert written_values == ["valid"]
