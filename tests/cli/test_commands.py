"""Commands that start no Ray: input errors, dry runs, single runs and packaging."""

import csv
import errno
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ray_fair
from ray_fair.core.objectives import NODE_METRICS
from ray_fair.core.results import Result
from ray_fair.spaces.includes import list_shipped_spaces
from ray_fair.spaces.keys import CATALOGS
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import load_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from ray_fair.tracking.recorder import Recorder
from tests.conftest import ROOT
from tests.engine.stubs import create_stub_run

SETTINGS = {"dataset": "synthetic_social", "dataset.nodes": 200, "model": "gcn", "model.epochs": 5}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep fairvgnn_gird", "Did you mean fairvgnn_grid?"),
        ("sweep fairvgnn_grid --set model.epz=1", "Did you mean model.eps?"),
        ("sweep fairvgnn_grid --set model=gcn", "model.eps is not a parameter of gcn"),
        ("sweep fairvgnn_grid --set model.eps", "KEY=VALUE"),
        ("sweep fairvgnn_grid --set model.eps=[1", "--set model.eps"),
        ("sweep fairvgnn_grid --seeds ten", "seeds: 'ten'"),
        ("sweep fairvgnn_grid --trials 3", "--search optuna"),
        ("sweep fairvgnn_search --prune --seeds 1", "two or more seeds"),
        ("sweep fairvgnn_search --objective test_accuracy", "not a validation metric"),
        ("sweep fairvgnn_grid --data nowhere", "does not exist"),
        ("run --set dataset=dblp", "Set either model"),
        ("results nothing", "No runs of nothing"),
        ("list modles", "Did you mean models?"),
        ("data dlbp", "Did you mean dblp?"),
        ("cache drop", "Say which stage"),
        ("export nothing --out new", "nothing"),
    ],
)
def test_bad_input_prints_one_line_and_creates_no_store(cli, paths, command, message):
    result = cli(*command.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert not (paths.home / "store").exists()


@pytest.mark.parametrize("port", ["0", "65536", "http"])
def test_rejects_invalid_port(cli, capfd, port):
    with pytest.raises(SystemExit, match="2"):
        cli("ui", "--port", port)
    assert "expected an integer from 1 to 65535" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("error_number", "expected_status"), [(errno.EACCES, 2), (errno.ENOTDIR, 2), (errno.ENOSPC, 1)]
)
def test_os_error_prints_one_line(cli, monkeypatch, error_number, expected_status):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number), "out/index.html")

    monkeypatch.setattr("ray_fair.cli.listing.print_listing", raise_os_error)
    result = cli("list")
    (line,) = result.err.splitlines()
    assert (result.status, "out/index.html" in line) == (expected_status, True)


def test_list_names_every_space_and_method(cli):
    words = cli("list").out.split()
    method_names = [name for catalog in CATALOGS.values() for name in catalog]
    assert {*list_shipped_spaces(), *method_names} <= set(words)
    assert "model.eps=1.0" in cli("list", "models").out


def test_dry_run_downloads_nothing(cli, paths, tmp_path):
    result = cli("sweep", "fairvgnn_grid", "--dry-run", "--data", tmp_path)
    assert "runs: 1440 (0 done, 1440 to train)" in result.out
    assert "pokec_z is not here yet" in result.out
    assert not paths.download_directory.exists()


def test_dry_run_estimates_time_from_finished_runs(cli, paths, write_space):
    space = write_space(seeds="1-101")
    assert "a rough guess" in cli("sweep", space, "--dry-run").out
    store = Store(paths.store)
    first, *_ = plan_grid(load_space(space), DatasetCache(paths, store).prepare_dataset)
    store.save_run(first.training.key, Result(name="node", ended=0, seconds=360, pack="pack"))
    store.mark_pack_complete("pack", [first.training.key])
    result = cli("sweep", space, "--dry-run").out
    assert "time: about 10 hours, divided among the workers (from finished work)" in result
    assert "disk: about 6.0 MB" in result


@pytest.mark.parametrize(
    "values",
    [
        {"model.hidden": 10**12},
        {"model.hidden": 10**6, "model.layers": 20},
        {"attack": "nifa", "attack.samples": 10**10},
    ],
)
def test_rejects_run_that_exceeds_memory(paths, values):
    with pytest.raises(ray_fair.InputError, match=r"needs at least [\d,.]+ GiB of memory"):
        ray_fair.run(SETTINGS | values)


def test_results_are_read_without_importing_mlflow(paths):
    ray_fair.run(SETTINGS)
    script = "import ray_fair, sys; print(len(ray_fair.load_results('single_runs')), *sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    row_count, *modules = output.split()
    assert row_count == "1"
    assert not {"mlflow", "torch", "ray"} & set(modules)


def test_single_run_is_cached_and_retrained_if_corrupt(paths):
    metrics = ray_fair.run(SETTINGS, seed=2)
    (result_path,) = (paths.home / "store/runs").iterdir()
    mtime = result_path.stat().st_mtime_ns
    assert ray_fair.run(SETTINGS, seed=2) == metrics
    assert result_path.stat().st_mtime_ns == mtime
    for path in (paths.home / "store").rglob("*.*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert ray_fair.run(SETTINGS, seed=2) == metrics
    (row,) = ray_fair.load_results("single_runs").to_dict("records")
    assert (row["model.epochs"], row["seed"], row["status"]) == (5, 2, "finished")
    assert row["test_accuracy"] == metrics["test_accuracy"]


def test_failed_single_run_raises_and_is_recorded(paths):
    with pytest.raises(ray_fair.RunError):
        ray_fair.run({**SETTINGS, "model.lr": 1e30})
    assert ray_fair.load_results("single_runs")["status"].tolist() == ["failed"]


def test_cuda_never_falls_back_to_the_cpu(paths, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ray_fair.InputError, match="device=cuda"):
        ray_fair.run({**SETTINGS, "device": "cuda"})


def test_csv_escapes_formulas(cli, paths, write_space):
    result = Result(name="", ended=1e9, metrics={"val_gap": -0.5})
    Recorder(paths, load_space(write_space())).record_runs([(create_stub_run("=1+1", ""), result)])
    (row,) = csv.DictReader(io.StringIO(cli("results", "study", "--format", "csv").out))
    assert (row["model.name"], row["val_gap"], row["test_delta_eo"]) == ("'=1+1", "-0.5", "")


def test_wheel_includes_built_in_spaces(paths, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next((tmp_path / "dist").iterdir())).extractall(tmp_path / "site")
    script = (
        "from ray_fair.cli import main; from ray_fair.spaces.includes import list_shipped_spaces;"
        "print(*list_shipped_spaces().values());"
        "main(['sweep', 'fairvgnn_grid', '--profile=quick', '--dry-run'])"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert output.count(f"{tmp_path}/site/ray_fair/search_spaces") == len(list_shipped_spaces())
    assert "48 configurations" in output


def test_rejects_unusable_paths_and_addresses(cli, tmp_path, write_space, monkeypatch):
    (tmp_path / "file").touch()
    assert cli("sweep", write_space(), "--store", tmp_path / "file" / "store").status == 2
    assert cli("sweep", write_space(), "--set", "dataset=~no_such_user/x.yaml").status == 2
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    assert "ray job submit" in cli("sweep", write_space()).err


def test_objectives_are_metrics_and_cache_drop_keeps_unrelated_files(cli, paths):
    assert NODE_METRICS.directions.keys() <= ray_fair.run(SETTINGS).keys()
    unrelated_path = Path(paths.store, "runs", "notes.txt")
    unrelated_path.touch()
    assert cli("cache", "drop", "run").status == 0
    assert list(unrelated_path.parent.iterdir()) == [unrelated_path]
