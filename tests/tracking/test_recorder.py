import math
import random
import shlex
from contextlib import suppress
from dataclasses import replace

import pytest
from mlflow import MlflowClient

import ray_fair
from ray_fair.core.errors import InputError
from ray_fair.core.objectives import get_group_metric_key
from ray_fair.core.results import Result
from ray_fair.core.yaml_loader import parse_yaml
from ray_fair.tracking.client import Tracker
from ray_fair.tracking.recorder import Recorder
from ray_fair.tracking.records import TAG_CHUNK_LENGTH, MlflowRecord, decode_record, split_long_tags
from tests.tracking.factories import make_result, make_run, search_records


def test_emissions_count_a_shared_stage_once(record_runs):
    record_runs(
        (make_run("a"), make_result(seconds=20, stage_seconds={"oracle": 40})),
        (make_run("b"), make_result(seconds=0, stage_seconds={"oracle": 40})),
    )
    grams = sorted(ray_fair.load_results("study")["co2e_grams"])
    assert grams == pytest.approx([1.0908 / 2, 1.0908], abs=1e-4)


def test_runs_are_recorded_once_under_their_configuration(paths, record_runs):
    first = make_run(seed=1), make_result(0.5, {"gap": 0.1})
    second = make_run(seed=2), make_result(0.7)
    for results in ([first], [first, second], [first, second]):
        record_runs(*results)
    (parent,) = search_records(paths, "configuration")
    children = search_records(paths, "run")
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [parent.info.run_id] * 2
    expected = {"val_accuracy": 0.6, "val_accuracy_std": 0.1, "gap": 0.1, "seeds": 2}
    assert {name: parent.data.metrics[name] for name in expected} == pytest.approx(expected)
    assert ray_fair.load_results("study")["gap"].isna().tolist() == [False, True]


def test_deleted_configuration_is_rebuilt_from_all_seeds(paths, record_runs):
    results = [(make_run(seed=seed), make_result(seed / 10)) for seed in (1, 2, 6)]
    record_runs(*results[:2])
    (parent,) = search_records(paths, "configuration")
    MlflowClient(paths.tracking_uri).delete_run(parent.info.run_id)
    record_runs(results[2])
    (parent,) = search_records(paths, "configuration")
    assert parent.data.metrics["val_accuracy"] == pytest.approx(0.3)
    parent_ids = {child.data.tags["mlflow.parentRunId"] for child in search_records(paths, "run")}
    assert parent_ids == {parent.info.run_id}


def test_deleted_run_is_excluded_from_configuration_summary(paths, record_runs):
    record_runs((make_run(seed=1), make_result(0.2, {"gap": 0.1})), make_run(seed=2))
    run_id = ray_fair.load_results("study")["run_id"][0]
    MlflowClient(paths.tracking_uri).delete_run(run_id)
    record_runs()
    (parent,) = search_records(paths, "configuration")
    assert (parent.data.metrics["val_accuracy"], parent.data.metrics["seeds"]) == (0.5, 1)
    assert math.isnan(parent.data.metrics["gap"])


def test_finished_run_replaces_interrupted_and_failed_records(paths, record_runs, monkeypatch):
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(Tracker, "end_record", lambda *_: 1 / 0)
        record_runs(make_run())
    assert ray_fair.load_results("study").empty
    record_runs((make_run(), Result(name="", ended=1e9, error="out of memory")))
    assert ray_fair.load_results("study")["error"].tolist() == ["out of memory"]
    record_runs(make_run())
    assert [record.info.status for record in search_records(paths, "run")] == ["FINISHED"]
    assert search_records(paths, "configuration")[0].info.status == "FINISHED"


def test_concurrent_recorders_record_each_run_once(paths, space):
    first, second = Recorder(paths, space), Recorder(paths, space)
    for seed in (1, 2, 3):
        for recorder in (first, second) if seed % 2 else (second, first):
            recorder.record_runs([(make_run(seed=seed), make_result())])
    assert [len(search_records(paths, kind)) for kind in ("run", "configuration")] == [3, 1]


def test_run_recorded_by_two_machines_counts_once(paths, space, tmp_path):
    other_paths = replace(paths, home=tmp_path)
    recorders = [Recorder(paths, space), Recorder(other_paths, space)]
    for recorder in recorders:
        recorder.record_runs([])
    for recorder in recorders:
        recorder.record_runs([(make_run(), make_result())])
    assert len(search_records(paths, "run")) == 2
    assert len(ray_fair.load_results("study")) == 1


def test_results_have_device_threads_and_data_checksum(record_runs):
    environment = {"device": "cuda", "threads": "4"}
    record_runs((make_run(data_checksum="abc"), make_result(environment=environment)))
    (row,) = ray_fair.load_results("study").to_dict("records")
    assert (row["device"], row["threads"], row["data_checksum"]) == ("cuda", 4, "abc")


def test_long_values_round_trip(record_runs, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRUNCATE_LONG_VALUES", "false")
    groups = [f"a district with a long name, number {index}" for index in range(250)]
    result = make_result(
        metrics={get_group_metric_key("test_accuracy", 249): 0.25},
        groups=groups,
        notes={"gap": "n" * 9000},
    )
    for _ in range(2):
        record_runs((make_run("x" * 20_000), result))
    (row,) = ray_fair.load_results("study").to_dict("records")
    assert row[f"test_accuracy[{groups[-1]}]"] == 0.25
    assert (row["model.name"], row["notes"]) == ("x" * 20_000, "gap: " + "n" * 9000)


def test_truncated_tag_is_readable_and_repaired_by_the_next_sweep(paths, record_runs):
    groups = [f"a district with a long name, number {index}" for index in range(250)]
    metrics = {get_group_metric_key("test_accuracy", index): 0.25 for index in range(250)}
    item = make_run(), make_result(metrics=metrics, groups=groups)
    record_runs(item)
    run_id = ray_fair.load_results("study")["run_id"][0]
    truncated_text = str(groups).replace("'", '"')[:8000]
    MlflowClient(paths.tracking_uri).set_tag(run_id, "ray_fair.groups", truncated_text)
    columns = set(ray_fair.load_results("study"))
    assert {f"test_accuracy[{groups[0]}]", "test_accuracy[group 249]"} <= columns
    record_runs(item)
    assert f"test_accuracy[{groups[249]}]" in ray_fair.load_results("study")


def test_overwritten_chunked_tag_round_trips():
    rng, stored_tags = random.Random(0), {}
    for _ in range(100):
        length = max(0, rng.randrange(4) * TAG_CHUNK_LENGTH + rng.randint(-1, 1))
        value = rng.randbytes(length).hex()[:length]
        stored_tags |= split_long_tags({"name": value})
        assert max(map(len, stored_tags.values())) <= TAG_CHUNK_LENGTH
        assert (
            decode_record(MlflowRecord("", "", 0, dict(stored_tags), {}, {})).tags["name"] == value
        )


def test_non_ascii_path_round_trips(paths, record_runs):
    path = "/data/é @ 😀/graph.yaml"
    error = Result(name="", ended=1e9, error="cannot read \udcff\0")
    record_runs((make_run(values={"dataset": path}), error))
    assert ray_fair.load_results("study")["dataset"].tolist() == [path]
    (record,) = search_records(paths, "run")
    dataset_option = shlex.split(record.data.tags["ray_fair.command"])[2]
    assert parse_yaml(dataset_option.removeprefix("--set=dataset="), "test") == path


def test_newer_format_is_rejected(cli, paths, record_runs):
    record_runs(make_run())
    run_id = ray_fair.load_results("study")["run_id"][0]
    MlflowClient(paths.tracking_uri).set_tag(run_id, "ray_fair.format", "2")
    result = cli("results", "study")
    assert (result.status, "upgrade ray_fair" in result.err) == (2, True)
    with pytest.raises(InputError, match="has format 2"):
        record_runs(make_run())


def test_deleted_experiment_raises_input_error(paths, record_runs):
    record_runs(make_run())
    client = MlflowClient(paths.tracking_uri)
    client.delete_experiment(client.get_experiment_by_name("study").experiment_id)
    with pytest.raises(InputError, match="mlflow experiments restore"):
        record_runs(make_run())
