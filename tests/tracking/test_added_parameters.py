"""Which records a run replaces after its method has gained or lost a parameter."""

import pytest
from mlflow import MlflowClient

import ray_fair
from ray_fair.tracking.distinct import read_distinct_runs
from tests.tracking.factories import make_run, search_records


def make_dropout_run(dropout, default_dropout=0.0):
    default_keys = frozenset(["model.dropout"] if dropout == default_dropout else [])
    return make_run(values={"model.dropout": dropout}, default_keys=default_keys)


def read_current_keys():
    results = ray_fair.load_results("study")
    return set(zip(results["configuration"], results["seed"], strict=True))


def get_keys(*runs):
    return {(run.configuration_key, run.seed) for run in runs}


def test_default_value_replaces_every_seed_without_the_parameter(record_runs):
    other_run, new_run = make_run("b"), make_dropout_run(0.0)
    record_runs(make_run(seed=1), make_run(seed=2), other_run)
    record_runs(new_run)
    assert read_current_keys() == get_keys(other_run, new_run)
    assert len(ray_fair.load_results("study", replaced=True)) == 4


def test_non_default_value_replaces_nothing(record_runs):
    old_run, new_run = make_run(), make_dropout_run(0.5)
    for latest_run in (old_run, new_run, old_run):
        record_runs(latest_run)
    assert read_current_keys() == get_keys(old_run, new_run)


def test_removed_parameter_replaces_only_its_default_value(record_runs):
    old_run, default_run, other_run = make_run(), make_dropout_run(0.0), make_dropout_run(0.5)
    record_runs(old_run, default_run, other_run, old_run)
    assert read_current_keys() == get_keys(old_run, other_run)


def test_removed_parameter_replaces_record_without_defaults_tag(paths, record_runs):
    encoder_run = make_run(values={"encoder": "shallow"})
    record_runs(make_dropout_run(0.5), encoder_run)
    for record in search_records(paths, "run"):
        MlflowClient(paths.tracking_uri).delete_tag(record.info.run_id, "ray_fair.defaults")
    record_runs(make_run())
    assert read_current_keys() == get_keys(make_run(), encoder_run)


def test_changed_default_does_not_replace_the_earlier_value(record_runs):
    runs = make_dropout_run(0.0), make_dropout_run(0.5, default_dropout=0.5)
    record_runs(*runs)
    assert read_current_keys() == get_keys(*runs)


@pytest.mark.parametrize(("dropout", "is_replaced"), [(0.0, True), (0.5, False)])
def test_replacement_applies_across_experiments(dropout, is_replaced, paths, record_runs):
    record_runs(make_run(), name="old")
    record_runs(make_dropout_run(dropout), name="new")
    runs = read_distinct_runs(paths)
    actual = dict(zip(runs["spaces"], runs["replaced"], strict=True))
    assert actual == {"old": is_replaced, "new": False}
