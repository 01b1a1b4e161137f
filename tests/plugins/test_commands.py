"""End-to-end tests of the example methods."""

import shutil

import pytest

import ray_fair
from ray_fair.engine.search import run_optuna_search
from ray_fair.spaces.space import load_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from tests.plugins.runner import EXAMPLES_DIRECTORY, PACKAGE_MODEL


def test_examples_are_swept_reported_and_invalidated_by_edit(local_sweep, cli, tmp_path):
    directory = shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "examples")
    space = directory / "own_methods.yaml"
    result = cli("sweep", space)
    assert result.status == 0, result.out + result.err
    assert all(
        name in result.out
        for name in ("MyGNN", "train_parity_gnn", "remove_inter_group_edges", "MeanAlignedDecoder")
    )
    runs = ray_fair.load_results("own_methods").set_index(["model", "attack", "defense"])
    assert list(runs["status"]) == ["finished"] * 13

    values = {"dataset": "synthetic_social", "dataset.nodes": 200, "model.epochs": 20}
    values |= {"model": f"{directory}/my_gnn.py:MyGNN", "model.lr": 0.01, "model.hidden": 16}
    local_metrics = ray_fair.run(values, store=tmp_path / "empty")
    (sweep_auc,) = runs.loc[[("my_gnn.py:MyGNN", "none", "none")], "test_auc"]
    assert local_metrics["test_auc"] == pytest.approx(sweep_auc, abs=1e-6)

    assert cli("report", "own_methods", "--out", tmp_path / "report").status == 0
    assert "train_parity_gnn" in (tmp_path / "report" / "index.html").read_text()

    # The custom training loop imports this file, and it is also used as a decoder.
    module = directory / "my_gnn.py"
    module.write_text(module.read_text().replace("relu()", "tanh()"))
    assert "runs: 13 (6 done, 7 to train)" in cli("sweep", space, "--dry-run").out
    assert ray_fair.run(values, store=tmp_path / "empty") != local_metrics
    assert sorted(ray_fair.load_results("single_runs", replaced=True)["replaced"]) == [False, True]


def test_ray_workers_resolve_relative_paths_and_report_exit(cluster, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
import os, pathlib, torch
from ray_fair.own import Fit
def train_model(task, seed):
    if seed == 2:
        os._exit(0)
    epoch = int(pathlib.Path("epoch" + ".cfg").read_text())
    return Fit(logits=lambda graph, nodes: torch.zeros(len(nodes), 2), epoch=epoch)
"""
    (tmp_path / "method.py").write_text(code)
    (tmp_path / "epoch.cfg").write_text("6")
    space = "{dataset: synthetic_social, dataset.nodes: 100, model: 'method.py:train_model'}"
    (tmp_path / "study.yaml").write_text(f"seeds: 1-2\nspace: {space}")
    result = cli("sweep", "study.yaml")
    assert result.status == 1
    assert "method.py, line 6: SystemExit" in result.err
    assert ray_fair.load_results("study")["selected_epoch"].max() == 7
    assert "1 done" in cli("sweep", "study.yaml", "--dry-run").out
    (tmp_path / "epoch.cfg").write_text("7")
    assert "0 done" in cli("sweep", "study.yaml", "--dry-run").out


def test_search_samples_module_parameters(paths, write_space):
    ranges = {
        "model.hidden_channels": {"low": 4, "high": 64},
        "model.dropout": {"low": 0, "high": 1},
        "model.eps": {"low": 0.1, "high": 2},
    }
    space = load_space(write_space(PACKAGE_MODEL | ranges, search="optuna", trials=4))
    runs = run_optuna_search(space, DatasetCache(paths, Store(paths.store)), lambda runs: None)
    keywords = [run.training.settings["model"].keywords for run in runs]
    for name, expected_type in (("hidden_channels", int), ("dropout", float), ("eps", float)):
        samples = {values[name] for values in keywords}
        assert len(samples) > 1
        assert {type(value) for value in samples} == {expected_type}
