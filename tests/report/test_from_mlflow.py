"""Reports and notebooks on real MLflow, and on a real sweep."""

import json
from dataclasses import replace
from urllib.parse import unquote

import nbformat
import pytest
from nbclient import NotebookClient

from ray_fair.core.results import Result
from ray_fair.report.contents import PAPERS, Report
from ray_fair.spaces.space import load_space
from ray_fair.tracking.recorder import Recorder
from tests.conftest import ROOT
from tests.engine.stubs import create_stub_run, create_stub_stage


def make_result(accuracy, ended=1e9, **fields):
    return Result(name="", ended=ended, metrics={"test_accuracy": accuracy}, **fields)


@pytest.fixture
def create_recorder(paths, write_space):
    space = load_space(write_space())
    return lambda name: Recorder(paths, replace(space, name=name))


def test_run_in_several_spaces_is_counted_once(create_recorder):
    first, second = create_stub_run("a", "", seed=1), create_stub_run("a", "", seed=2)
    create_recorder("one").record_runs(
        [(first, make_result(0.2, seconds=9)), (second, make_result(0, error="no"))]
    )
    create_recorder("two").record_runs(
        [(first, make_result(0.2, seconds=9)), (second, make_result(0.4))]
    )
    report = Report.load()
    assert report.runs["co2e_grams"].sum() == Report.load("two").runs["co2e_grams"].sum() > 0
    table = report.sweeps("one")[0].table
    assert table.frame.loc[0, ["mean", "runs"]].tolist() == [pytest.approx(30), 2]
    link = unquote(table.sections[0].rows[0][-1].url)
    assert json.loads(link.split("runs=")[1].split("&")[0]) == list(report.runs["run_id"])


def test_new_data_outdates_runs_in_other_spaces(create_recorder):
    old = create_stub_run("a", "")
    create_recorder("two").record_runs([(old, make_result(0.2))])
    create_recorder("one").record_runs(
        [(replace(old, configuration_key="new"), make_result(0.4, ended=2e9))]
    )
    runs = Report.load().runs
    assert dict(zip(runs["test_accuracy"], runs["replaced"], strict=True)) == {
        0.2: True,
        0.4: False,
    }


def test_sweep_on_restored_data_makes_run_current(create_recorder):
    old = (create_stub_run("a", ""), make_result(0.2))
    edited = (replace(old[0], configuration_key="new"), make_result(0.4, ended=1.1e9))
    for name, result in (("one", old), ("two", edited), ("one", old)):
        recorder = create_recorder(name)
        recorder.record_runs([result])
        recorder.update_configurations()
    assert Report.load().runs.query("not replaced")["test_accuracy"].tolist() == [0.2]


def test_run_includes_the_metrics_of_its_stages(create_recorder):
    reference = create_stub_stage("reference", "")
    anpo, recorder = create_stub_stage("anpo", "", reference=reference), create_recorder("one")
    counts = {"pairs_positive_inter": 8, "kept_positive_inter": 6}
    recorder.record_stage(reference, Result(name="", ended=1e9, metrics=counts))
    recorder.record_stage(
        anpo, Result(name="", ended=1e9, curves={"val_auc": [(0, 0.9), (40, 0.7)]})
    )
    recorder.record_runs([(create_stub_run("a", "", stage=anpo), make_result(0.5))])
    names = ["kept_positive_inter", "anpo_val_auc_0", "anpo_val_auc_1", "anpo_auc_spread"]
    assert Report.load().runs.loc[0, names].tolist() == pytest.approx([0.75, 0.9, 0.7, 0.1])


def test_committed_snapshot_has_valid_gains():
    runs = Report.load(file=ROOT / "analysis" / "results.csv").runs
    assert runs.loc[runs["status"] == "finished", "val_gain"].between(-1, 1).all()


def test_empty_report_lists_sweep_commands(cli, tmp_path):
    output_directory, snapshot_path = tmp_path / "out", tmp_path / "saved.csv"
    assert (
        cli("report", "--out", output_directory, "--save", snapshot_path).out
        == f"{output_directory / 'index.html'}\n"
    )
    assert Report.load(file=snapshot_path).runs.empty
    assert (
        "ray-fair sweep nifa_main --set=dataset=dblp"
        in (output_directory / "index.html").read_text()
    )
    assert cli("report", "nifa_main", "--out", output_directory).status == 2


@pytest.mark.parametrize("paper", PAPERS)
def test_reproduce_plans_all_spaces_before_running(cli, paper):
    result = cli("reproduce", paper, "--profile", "quick", "--dry-run")
    assert all(f"{space}: " in result.out for space in PAPERS[paper].spaces)
    assert cli("reproduce", paper, "--profile", "quick", "--set", "dataset=nowhere").status == 2
    assert Report.load().runs.empty


def test_notebooks_execute_on_mlflow_runs_and_snapshot(local_sweep, cli, monkeypatch, tmp_path):
    monkeypatch.setitem(PAPERS, "nifa", replace(PAPERS["nifa"], spaces=["nifa_ablation"]))
    result = cli("reproduce", "nifa", "--profile", "quick", "--out", tmp_path / "out")
    assert result.status == 0, result.err
    assert (tmp_path / "out" / "figures" / "nifa-figure-2.png").is_file()

    # The notebooks share one kernel, since starting a kernel is slow.
    notebook = nbformat.v4.new_notebook()
    for source in ('file="results.csv"', "file=None"):
        for path in sorted((ROOT / "analysis").glob("*.ipynb")):
            cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
            assert not any(cell.outputs for cell in cells), f"clear the outputs of {path.name}"
            texts = [cell.source.replace('file="results.csv"', source) for cell in cells]
            notebook.cells += map(nbformat.v4.new_code_cell, ["%reset -f", *texts])
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "analysis"}}).execute()
    html = "".join(
        output.get("data", {}).get("text/html", "")
        for cell in notebook.cells
        for output in cell.outputs
    )
    assert "synthetic_social, strict protocol, synthetic data" in html
    assert "data:image/png" in html
