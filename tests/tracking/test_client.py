"""Connections to MLflow, the creation of its database, and its undocumented interfaces."""

import shutil
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient
from mlflow.store.db import utils as mlflow_database

import ray_fair
from ray_fair.core.errors import InputError, RunError
from ray_fair.core.paths import Paths
from ray_fair.core.results import Result
from ray_fair.tracking import client, sqlite
from ray_fair.tracking.client import Tracker
from ray_fair.tracking.recorder import Recorder
from tests.conftest import find_free_port, start_process, wait_until
from tests.tracking.factories import make_result, make_run, search_records


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_sql_queries_match_the_client(paths, space, record_runs, monkeypatch):
    curves = {"loss": [(1, 0.5), (2, 0.25)]}
    results = [(make_run(seed=seed), make_result(seed / 7, curves=curves)) for seed in range(6)]
    failure = make_run("b"), Result(name="", ended=1e9, error="broken")
    Recorder(paths, space).record_runs([*results, failure])
    record_runs(results[0], name="other")
    tracker = Tracker(paths)
    experiment_id = tracker.get_experiment_id("study")
    tracker.delete_record(tracker.read_ended_records(experiment_id)[0])
    monkeypatch.setattr(client, "_PAGE_SIZE", 2)
    expected = [
        record for record in tracker.iterate_records(experiment_id) if record.status != "RUNNING"
    ]
    assert len(expected) == 6
    assert tracker.read_ended_records(experiment_id) == expected
    experiments = sorted(tracker.list_experiments(), key=lambda e: e.experiment_id)
    assert sqlite.read_experiments(paths.tracking_uri) == experiments


def test_pagination_returns_all_runs(paths, record_runs, monkeypatch):
    record_runs(*(make_run(seed=seed) for seed in range(8)))
    monkeypatch.setattr(client, "_PAGE_SIZE", 3)
    assert ray_fair.load_results("study")["seed"].tolist() == list(range(8))
    tracker = Tracker(paths)
    assert len(list(tracker.iterate_records(tracker.get_experiment_id("study")))) == 8 + 1


def test_mlflow_ui_reads_the_training_view_tag():
    import mlflow.server

    ((name, value),) = client.get_training_view_tags().items()
    ui_directory = Path(mlflow.server.__file__).parent / "js" / "build"
    for text in (name, value):
        assert any(text.encode() in path.read_bytes() for path in ui_directory.rglob("*.js"))


def test_concurrent_commands_create_one_database(tmp_path):
    script = (
        "import sys; from ray_fair.core.paths import Paths;"
        "from ray_fair.tracking.client import Tracker;"
        "print(Tracker(Paths.resolve(sys.argv[1])).get_experiment_id('study', create=True))"
    )
    command = [sys.executable, "-c", script, tmp_path / "é @ 😀"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["1\n"] * 3


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (sqlite3.OperationalError("disk full"), InputError)],
)
def test_interrupted_creation_leaves_no_database(error, expected_type, tmp_path, monkeypatch):
    def raise_error(engine):
        raise error

    monkeypatch.setattr(mlflow_database, "_upgrade_db", raise_error)
    with pytest.raises(expected_type):
        Tracker(Paths.resolve(tmp_path))
    assert not list(tmp_path.glob("mlflow.db*"))


def test_partially_migrated_database_is_recreated(paths, record_runs):
    database_path = paths.home / "mlflow.db"
    script = "DELETE FROM experiments; DROP TABLE params; UPDATE alembic_version SET version_num=''"
    execute_sql(database_path, script)
    partial_path = shutil.copy(database_path, paths.home / "mlflow.db.partial-killed")
    record_runs(make_run())
    assert len(ray_fair.load_results("study")) == 1
    assert not partial_path.exists()


@pytest.mark.parametrize("script", ["DROP TABLE experiments", "DELETE FROM alembic_version", None])
def test_damaged_database_with_records_is_not_recreated(script, paths, record_runs, tmp_path):
    record_runs(make_run())
    home = shutil.copytree(paths.home, tmp_path / "copy")
    database_path = home / "mlflow.db"
    if script:
        execute_sql(database_path, script)
    else:
        database_path.write_bytes(b"overwritten" + database_path.read_bytes())
    inode = database_path.stat().st_ino
    with suppress(InputError):
        Tracker(Paths.resolve(home))
    assert database_path.stat().st_ino == inode
    assert b"ray_fair.kind" in database_path.read_bytes()


def test_write_error_raises_run_error(paths, record_runs):
    trigger = "CREATE TRIGGER quota BEFORE INSERT ON params BEGIN SELECT RAISE(FAIL, 'full'); END"
    execute_sql(paths.home / "mlflow.db", trigger)
    with pytest.raises(RunError, match="Run the same command again"):
        record_runs(make_run())
    execute_sql(paths.home / "mlflow.db", "DROP TRIGGER quota")
    record_runs(make_run())
    assert len(search_records(paths, "run")) == 1


def test_ui_server_accepts_runs(paths, record_runs, tmp_path):
    port = find_free_port()
    address = f"http://127.0.0.1:{port}"

    def is_healthy():
        with suppress(OSError):
            return urllib.request.urlopen(f"{address}/health").status == 200

    with start_process(["ray-fair", "ui", "--port", port]):
        wait_until(is_healthy)
        remote_paths = Paths.resolve(tmp_path / "laptop", tracking_uri=address)
        for _ in range(2):
            record_runs(make_run("x" * 9000), destination=remote_paths)
        results = ray_fair.load_results("study", tracking_uri=address)
        assert results["model.name"].tolist() == ["x" * 9000]
    assert len(search_records(paths, "run")) == 1


@pytest.mark.parametrize(
    "template", ["ann:secret@{}", "secret@{}", "{}/?token=secret", "{}?a=b&password=x@secret"]
)
def test_connection_error_omits_credentials(template, paths, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    address = f"127.0.0.1:{find_free_port()}"
    with pytest.raises(InputError, match=f"MLflow at http://{address}") as error:
        ray_fair.load_results("study", tracking_uri=f"http://{template.format(address)}")
    assert "secret" not in str(error.value)


def test_recorded_error_omits_credentials(paths, record_runs):
    store = "s3://bucket/study?token=secret"
    error = f"Cannot write {store}: the token secret expired at https://ann:other@host/path"
    item = make_run(), Result(name="", ended=1e9, error=error)
    record_runs(item, destination=replace(paths, store=store))
    expected = "Cannot write s3://bucket/study: the token *** expired at https://host/path"
    assert ray_fair.load_results("study")["error"].tolist() == [expected]


@pytest.mark.parametrize(
    ("scheme", "module", "package"),
    [("postgresql+psycopg2", "psycopg2", "psycopg2-binary"), ("mysql", "MySQLdb", "mysqlclient")],
)
def test_missing_driver_names_its_package(scheme, module, package, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    uri = f"{scheme}://127.0.0.1:{find_free_port()}/runs?password=secret"
    result = cli("results", "study", "--tracking-uri", uri)
    assert (result.status, f"pip install '{package}'" in result.err) == (2, True)
    assert "secret" not in result.err


def test_databricks_experiments_are_in_the_user_directory(paths, record_runs, monkeypatch):
    def create_workspace_client(profile):
        user = SimpleNamespace(user_name=f"ann@{profile}.org")
        return SimpleNamespace(current_user=SimpleNamespace(me=lambda: user))

    sdk_stub = SimpleNamespace(WorkspaceClient=create_workspace_client)
    monkeypatch.setitem(sys.modules, "databricks.sdk", sdk_stub)
    monkeypatch.setattr(client, "MlflowClient", lambda _: MlflowClient(paths.tracking_uri))
    record_runs(make_run(), destination=replace(paths, tracking_uri="databricks://lab"))
    assert len(search_records(paths, "run", "/Users/ann@lab.org/study")) == 1
    assert len(ray_fair.load_results("study", tracking_uri="databricks://lab")) == 1
