"""A table never mixes versions of a dataset or of a method."""

import math
from dataclasses import replace

import pytest
from mlflow import MlflowClient

import ray_fair
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.tracking.distinct import read_distinct_runs
from tests.tracking.factories import make_result, make_run, search_records

CHANGES = {
    "dataset": ({"data_checksum": "old"}, {"data_checksum": "new"}),
    "method": ({"choice_versions": {"model": "1"}}, {"choice_versions": {"model": "2"}}),
}


def read_column(name):
    return ray_fair.load_results("study")[name].tolist()


def test_latest_configuration_key_determines_visible_run(record_runs):
    old = make_run(), make_result(0.5)
    new = replace(old[0], configuration_key="edited"), make_result(0.9)
    for run, result in (old, new, old):
        record_runs((run, result))
        assert read_column("val_accuracy") == [result.metrics["val_accuracy"]]
    assert len(ray_fair.load_results("study", replaced=True)) == 2


def test_new_configuration_key_hides_every_old_seed(record_runs):
    old_runs = [make_run(seed=seed) for seed in (1, 2, 3)]
    record_runs(*old_runs)
    record_runs((replace(old_runs[0], configuration_key="edited"), make_result(0.9)))
    assert read_column("val_accuracy") == [0.9]
    record_runs(*old_runs)
    assert read_column("val_accuracy") == [0.5] * 3


@pytest.mark.parametrize(("old", "new"), CHANGES.values(), ids=CHANGES)
def test_new_version_hides_other_configurations_until_reverted(old, new, cli, paths, record_runs):
    record_runs(make_run("a", **old), make_run("b", **old))
    record_runs(make_run("a", **new))
    assert read_column("model.name") == ["a"]
    assert "Outdated runs hidden: 2" in cli("results", "study", "--format=csv").err
    summaries = [record.data.metrics for record in search_records(paths, "configuration")]
    assert sorted(metrics["seeds"] for metrics in summaries) == [0, 0, 1]
    assert sum(math.isnan(metrics["val_accuracy"]) for metrics in summaries) == 2

    record_runs(make_run("a", **old))
    assert read_column("model.name") == ["a", "b"]
    summaries = [record.data.metrics for record in search_records(paths, "configuration")]
    assert sum(metrics["val_accuracy"] == 0.5 for metrics in summaries) == 2


def test_deleting_the_new_records_does_not_restore_outdated_runs(paths, record_runs):
    record_runs(make_run("a", data_checksum="old"))
    record_runs(make_run("b", data_checksum="new"))
    for kind in ("run", "configuration"):
        for record in search_records(paths, kind):
            if record.data.params["model.name"] == "b":
                MlflowClient(paths.tracking_uri).delete_run(record.info.run_id)
    assert ray_fair.load_results("study").empty


def test_variants_of_a_built_in_dataset_do_not_hide_each_other(record_runs):
    variants = [{}, {"protocol": "paper"}, {"dataset.nodes": 9}, {"encoder": "vanilla"}]
    for index, values in enumerate(variants):
        record_runs(make_run(values=values, data_checksum=str(index)))
    assert sorted(read_column("data_checksum")) == ["0", "1", "2", "3"]


def test_upgrade_hides_runs_of_a_method_that_was_not_swept(record_runs, monkeypatch):
    version = VICTIMS["gcn"].version
    record_runs(make_run(values={"model": "gcn"}, choice_versions={"model": str(version)}))
    record_runs(make_run())
    assert read_column("model") == ["gcn", "stub"]
    monkeypatch.setitem(VICTIMS, "gcn", replace(VICTIMS["gcn"], version=version + 1))
    record_runs(make_run())
    assert read_column("model") == ["stub"]


def test_changed_input_hides_only_the_runs_that_read_it(record_runs):
    def make_item(name, seed, inputs):
        return make_run(name, seed), make_result(inputs=inputs)

    record_runs(*(make_item(n, seed, {f"/{n}.json": "old"}) for n in "ab" for seed in (1, 2)))
    record_runs(make_item("a", 1, {"/a.json": "new"}))
    assert (read_column("model.name"), read_column("seed")) == (["a", "b", "b"], [1, 1, 2])
    assert ray_fair.load_results("study", replaced=True)["configuration"].nunique() == 3


@pytest.mark.parametrize(("old", "new"), CHANGES.values(), ids=CHANGES)
def test_latest_version_applies_across_spaces(old, new, paths, record_runs):
    for name, fields in (("first", old), ("second", new), ("first", old)):
        record_runs(make_run(name, **fields), name=name)
        assert read_distinct_runs(paths).query("not replaced")["spaces"].tolist() == [name]
