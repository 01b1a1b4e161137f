"""The quick profiles of the shipped spaces, in one store, as `reproduce` runs them."""

import shutil
from collections import Counter

import pytest

import ray_fair
from ray_fair.spaces.includes import list_shipped_spaces
from ray_fair.tracking.client import Tracker


@pytest.fixture(scope="module")
def quick_store(tmp_path_factory):
    """Shared by the tests of quick profiles, so that each stage is computed once."""
    return tmp_path_factory.mktemp("store")


def test_fairtag_grid_shares_and_records_stages(
    local_sweep, cli, paths, quick_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_FAIR_STORE", str(quick_store))
    assert cli("sweep", "fairtag_grid", "--profile", "quick").status == 0
    tracker = Tracker(paths)
    records = list(tracker.iterate_records(tracker.get_experiment_id("fairtag_grid")))
    stages = {r.run_id: r for r in records if r.tags["ray_fair.kind"] == "stage"}
    names = Counter(record.tags["mlflow.runName"].split()[0] for record in stages.values())
    assert names == {"oracle": 1, "reference": 1, "anpo": 2}
    assert {record.status for record in stages.values()} == {"FINISHED"}
    runs = ray_fair.load_results("fairtag_grid")
    assert len(runs) == 2
    for run_id in runs["run_id"]:
        tags = tracker.read_record(run_id).tags
        assert {tags[f"ray_fair.stage_run.{name}"] for name in names} <= stages.keys()
    for run_id in stages:
        assert len(tracker._client.get_metric_history(run_id, "curve/loss")) > 1

    search = ["--search=optuna", "--trials=2", "--set=split_seed=1"]
    assert "Nothing to do" in cli("sweep", "fairtag_grid", "--profile=quick", *search).err
    monkeypatch.setenv("RAY_FAIR_STORE", str(shutil.copytree(quick_store, tmp_path / "copy")))
    assert "× anpo" in cli("cache").out
    assert "× run" in cli("cache", "drop", "reference").out
    estimate = cli("sweep", "fairtag_grid", "--profile=quick", "--dry-run").out
    assert "oracle stages: 1 (0 to compute)" in estimate
    assert "anpo stages: 2 (2 to compute)" in estimate


def test_demo_shows_attack_and_fair_model_effects(cluster, cli):
    result = cli("sweep", "demo")
    assert result.status == 0, result.out + result.err
    runs = ray_fair.load_results("demo")
    means = runs.groupby(["model", "attack"]).mean(numeric_only=True)
    assert means["test_accuracy"].min() > 0.75
    for gap in (means["test_delta_sp"], means["test_delta_eo"]):
        assert gap["gcn", "nifa"] > gap["gcn", "none"] + 0.02
        assert gap["fairgnn", "none"] < gap["gcn", "none"] - 0.04


@pytest.mark.parametrize("name", list_shipped_spaces())
def test_quick_profile_learns(local_sweep, cli, quick_store, name):
    result = cli("sweep", name, "--profile=quick", "--seeds=1", "--store", quick_store)
    assert result.status == 0, result.out + result.err
    runs = ray_fair.load_results(name)
    assert set(runs["status"]) == {"finished"}
    assert runs["test_accuracy"].between(0, 1).all()
    # Both synthetic datasets are nearly balanced, so a constant predictor scores about 0.5.
    assert runs["test_accuracy"].median() > 0.6
    assert runs["test_auc"].median() > 0.65
    assert (runs["co2e_grams"] > 0).all()
