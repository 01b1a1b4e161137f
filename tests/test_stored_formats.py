"""A home directory of format 1 still opens.

`fixtures/format_1.tar.xz` was written by commit d5217f3 from synthetic data. The archive holds the
home directory of `study.yaml` and of one link-prediction run, and that commit's output tables.
"""

import io
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import ray_fair
from ray_fair.core.stages import create_data_stage
from ray_fair.report.contents import Report
from ray_fair.storage.store import Store

ARCHIVE = Path(__file__).parent / "fixtures" / "format_1.tar.xz"


@pytest.fixture
def archive_directory(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "format_1", filter="data")
    return tmp_path / "format_1"


@pytest.mark.parametrize("space", ["study", "single_runs"])
def test_results_equal_archived_csv(cli, archive_directory, space):
    result = cli("results", space, "--format", "csv", "--home", archive_directory / "home")
    expected = pd.read_csv(archive_directory / f"{space}.csv")
    assert result.status == 0
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(result.out))[expected.columns], expected)


def test_report_table_equals_archived_table(cli, archive_directory, tmp_path):
    result = cli(
        "report", "study", "--out", tmp_path / "report", "--home", archive_directory / "home"
    )
    table = Path("report", "tables", "space-study.csv")
    assert result.status == 0
    assert (tmp_path / table).read_text() == (archive_directory / table).read_text()
    assert "fairvgnn" in (tmp_path / "report" / "index.html").read_text()


def test_every_stored_result_and_dataset_is_readable(archive_directory):
    directory = archive_directory / "home" / "store"
    store = Store(str(directory))
    results = [store.read_run_result(path.stem) for path in (directory / "runs").iterdir()]
    assert len(results) == 9
    assert all(result.metrics and not result.error for result in results)
    for path in (directory / "datasets").iterdir():
        checksum = store.files.read_json(f"datasets/{path.name}")["checksum"]
        assert len(store.load_stage(create_data_stage(checksum)).arrays["edges"]) > 0


def read_results(cli, home):
    result = cli("results", "study", "--format", "csv", "--home", home)
    assert result.status == 0
    return pd.read_csv(io.StringIO(result.out))


def test_repeated_sweep_replaces_archived_runs(cli, local_sweep, archive_directory):
    home = archive_directory / "home"
    assert cli("sweep", archive_directory / "study.yaml", "--home", home).status == 0
    current_results, archived_results = (
        read_results(cli, home),
        pd.read_csv(archive_directory / "study.csv"),
    )
    assert current_results["status"].tolist() == ["finished"] * 8
    assert current_results["model.selection"].notna().all()
    assert not set(current_results["run_id"]) & set(archived_results["run_id"])
    report_runs = Report.load("study", home=home).runs.query("not replaced")
    assert sorted(report_runs["run_id"]) == sorted(current_results["run_id"])


def test_new_method_versions_hide_the_old_runs(cli, local_sweep, archive_directory, tmp_path):
    home = archive_directory / "home"
    options = ["--set=model=gcn", "--set=attack=[none,nifa]", "--set=model.dropout=0.25"]
    assert cli("sweep", archive_directory / "study.yaml", "--home", home, *options).status == 0
    assert read_results(cli, home)["model.dropout"].tolist() == [0.25] * 4
    results = ray_fair.load_results("study", home=home, replaced=True)
    assert results["model.dropout"].fillna(-1).value_counts().to_dict() == {-1: 8, 0.25: 4}
    assert " dropout " in cli("results", "study", "--replaced", "--home", home).out

    assert cli("report", "study", "--out", tmp_path / "report", "--home", home).status == 0
    table = pd.read_csv(tmp_path / "report" / "tables" / "space-study.csv")
    assert set(table["attack"]) == {"none", "nifa"}
    assert "fairvgnn" not in table.to_csv()


def test_export_rejects_run_of_older_version(cli, archive_directory, tmp_path):
    (run_id,) = pd.read_csv(archive_directory / "single_runs.csv")["run_id"]
    result = cli(
        "export", run_id, "--out", tmp_path / "export", "--home", archive_directory / "home"
    )
    assert result.status == 2
    assert f"has changed since run {run_id}" in result.err
