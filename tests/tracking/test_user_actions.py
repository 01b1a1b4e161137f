"""After any sequence of edits, sweeps and deletions, results equal those of an empty store."""

import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import ray_fair
from ray_fair.engine.worker import Worker
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from tests.tracking.factories import search_records

NODE_COUNT = 80
METRICS = ["val_auc", "test_auc", "test_accuracy"]
KEYS = ["model", "model.lr", "model.epochs", "split_seed"]
DATASET = "{nodes: nodes.csv, edges: edges.csv, id: id, label: label, sensitive: group}"
SPACE = """seeds: 1-2
space: {dataset: graph.yaml, model: [sgc, "model.py:Net"], model.lr: [0.05, 0.1], model.epochs: 3}
"""
MODEL_TEMPLATE = """import os, sys
from torch import nn
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
from action_helper import COLUMN

class Net(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.linear = nn.Linear(2, out_channels)

    def forward(self, x, edge_index):
        return self.linear(x[:, [{column}, COLUMN]])
"""
SUBSET_OPTIONS = ["--set=model=sgc", "--set=model=model.py:Net", "--set=model.lr=0.1"]


class Project:
    """The files of a study, each at a numbered revision."""

    def __init__(self, directory):
        self.directory = directory
        self.history = [{"data": 0, "model": 0, "helper": 0}]
        (directory / "lib").mkdir(parents=True)
        (directory / "graph.yaml").write_text(DATASET)
        (directory / "study.yaml").write_text(SPACE)
        edges = np.random.default_rng(0).integers(NODE_COUNT, size=(2 * NODE_COUNT, 2))
        pd.DataFrame(edges, columns=["source", "target"]).to_csv(
            directory / "edges.csv", index=False
        )
        self._write_files()

    def edit_file(self, name):
        revisions = self.history[-1]
        self.history.append({**revisions, name: (revisions[name] + 1) % 3})
        self._write_files()

    def undo_edit(self):
        self.history = self.history[:-1] or self.history
        self._write_files()

    def _write_files(self):
        revisions = self.history[-1]
        rng = np.random.default_rng(revisions["data"])
        label, group = rng.integers(2, size=(2, NODE_COUNT))
        features = {f"x{index}": rng.normal(label) for index in range(6)}
        nodes = pd.DataFrame({"id": range(NODE_COUNT), "label": label, "group": group, **features})
        nodes.to_csv(self.directory / "nodes.csv", index=False)
        (self.directory / "model.py").write_text(MODEL_TEMPLATE.format(column=revisions["model"]))
        (self.directory / "lib/action_helper.py").write_text(f"COLUMN = {3 + revisions['helper']}")


def train_in_empty_store(paths, values, seed, directory):
    store = Store(str(directory))
    (run,) = plan_grid(
        create_single_run_space(values, seed), DatasetCache(paths, store).prepare_dataset
    )
    (result,) = Worker(store, "cpu").train_pack([run.training])
    return [result.metrics[name] for name in METRICS]


@pytest.mark.parametrize("seed", range(2))
def test_results_equal_those_of_an_empty_store(
    seed, cli, paths, local_sweep, tmp_path, monkeypatch
):
    rng, project, expected_metrics = random.Random(seed), Project(tmp_path / "project"), {}
    monkeypatch.chdir(project.directory)

    def delete_record(kind):
        if records := search_records(paths, kind):
            record = rng.choice(sorted(records, key=lambda record: record.info.run_name))
            MlflowClient(paths.tracking_uri).delete_run(record.info.run_id)

    def get_expected_metrics(row):
        values = {key: None if pd.isna(row[key]) else row[key] for key in KEYS}
        cache_key = repr([project.history[-1], values, row["seed"]])
        if cache_key not in expected_metrics:
            directory = tmp_path / f"store_{len(expected_metrics)}"
            values["dataset"] = "graph.yaml"
            metrics = train_in_empty_store(paths, values, row["seed"], directory)
            expected_metrics[cache_key] = metrics
        return expected_metrics[cache_key]

    actions = [partial(project.edit_file, name) for name in project.history[0]]
    actions += [project.undo_edit] * 2
    actions += [partial(delete_record, kind) for kind in ("run", "configuration")]
    rng.shuffle(actions)
    assert cli("sweep", "study.yaml").status == 0
    for action in actions:
        action()
        options = [*rng.sample(SUBSET_OPTIONS, rng.randrange(2)), f"--seeds={rng.choice('123')}"]
        if rng.random() < 0.25:
            options += ["--search=optuna", f"--trials={rng.randint(1, 2)}"]
        sweep_result = cli("sweep", "study.yaml", *options)
        assert sweep_result.status == 0, sweep_result.err

        results = ray_fair.load_results("study")
        assert results["data_checksum"].nunique() == 1
        assert not results.duplicated([*KEYS, "seed"]).any()
        for row in results.to_dict("records"):
            assert [row[name] for name in METRICS] == pytest.approx(get_expected_metrics(row))
        for parent in search_records(paths, "configuration"):
            runs = results[results["configuration"] == parent.data.tags["ray_fair.key"]]
            assert parent.data.metrics["seeds"] == len(runs)
            expected_mean = pytest.approx(runs["test_auc"].mean(), nan_ok=True)
            assert parent.data.metrics["test_auc"] == expected_mean
