"""Scheduling and fault handling on a real Ray cluster, with stub stages and runs."""

from dataclasses import replace
from pathlib import Path

import pytest

import ray_fair
from ray_fair.core.costs import Cost
from ray_fair.core.errors import InputError, StoreError
from ray_fair.engine.executor import Executor
from ray_fair.engine.ray import tune
from ray_fair.spaces.space import load_space
from ray_fair.storage.store import Store
from tests.engine.stubs import StubWorker, count_attempts, create_stub_run, create_stub_stage


class StubExecutor(Executor):
    def _create_worker(self, allocation):
        return StubWorker(self._store, "cpu", timeout_seconds=self._space.resources.timeout)


@pytest.fixture
def execute_runs(cluster, paths, write_space):
    def execute_and_collect_records(runs, settings=(), **sections):
        space = load_space(write_space(settings, **sections))
        with StubExecutor(paths, space, Store(paths.store)) as executor:
            results = executor.execute(runs)
            executor.collect_records(runs)
        return {run.name: results[run.training.key] for run in runs}

    return execute_and_collect_records


def test_stages_are_shared_and_failure_propagates_only_to_dependents(execute_runs, tmp_path):
    root = create_stub_stage("root", tmp_path, "crash_once")
    valid_stage, failing_stage = (
        create_stub_stage("good", tmp_path, parent=root),
        create_stub_stage("bad", tmp_path, "raise", parent=root),
    )
    runs = [
        create_stub_run("a", tmp_path, stage=valid_stage),
        create_stub_run("b", tmp_path, stage=valid_stage),
        create_stub_run("raises", tmp_path, "raise", stage=valid_stage),
        create_stub_run(
            "blocked", tmp_path, stage=create_stub_stage("child", tmp_path, parent=failing_stage)
        ),
    ]
    results = execute_runs(runs)
    assert results["a"].metrics["depth"] == results["b"].metrics["depth"] == 2
    assert results["raises"].error.startswith("ValueError: raises is broken")
    assert results["blocked"].error.startswith("The bad stage failed: ValueError: bad is broken")
    attempt_counts = [
        count_attempts(tmp_path, name) for name in ("root", "good", "bad", "child", "blocked")
    ]
    assert attempt_counts == [2, 1, 1, 0, 0]

    attempt_count = count_attempts(tmp_path, "a")
    execute_runs([*runs, create_stub_run("added", tmp_path, stage=valid_stage)])
    assert [count_attempts(tmp_path, name) for name in ("good", "a", "added")] == [
        1,
        attempt_count,
        1,
    ]
    records = ray_fair.load_results("study")
    assert records["status"].value_counts().to_dict() == {"finished": 3, "failed": 2}


def test_lost_worker_is_retried_a_limited_number_of_times(execute_runs, tmp_path):
    runs = [
        create_stub_run("once", tmp_path, "crash_once"),
        create_stub_run("always", tmp_path, "crash"),
        create_stub_run("ok", tmp_path),
    ]
    results = execute_runs(runs, {"resources.pack": 1})
    assert results["once"].error is results["ok"].error is None
    assert "lost 4 times" in results["always"].error
    assert [count_attempts(tmp_path, name) for name in ("once", "always", "ok")] == [2, 4, 1]


def test_stage_fails_after_repeated_worker_loss(execute_runs, tmp_path):
    results = execute_runs(
        [
            create_stub_run(
                "blocked", tmp_path, stage=create_stub_stage("crashing", tmp_path, "crash")
            )
        ]
    )
    assert results["blocked"].error.startswith("The crashing stage failed: WorkerCrashedError")
    assert count_attempts(tmp_path, "crashing") == 4


def test_crashing_trial_is_bisected(execute_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "RETRY_COUNT", 0)
    monkeypatch.setattr(tune, "_MAX_TRIALS", 1)
    monkeypatch.setattr(tune, "_TRIALS_PER_SLOT", 0)
    faults = {"a": None, "b": None, "large": "crash when packed", "other": None}
    runs = [create_stub_run(name, tmp_path, fault) for name, fault in faults.items()]
    results = execute_runs(runs, {"resources.pack": 2})
    # A stub's val_accuracy is 1 / pack size.
    assert [results[name].metrics["val_accuracy"] for name in faults] == [0.5, 0.5, 1, 1]
    assert [count_attempts(tmp_path, name) for name in faults] == [1, 1, 3, 1]
    assert ray_fair.load_results("study", replaced=True)["status"].tolist() == ["finished"] * 4


@pytest.mark.parametrize(
    ("key", "value"),
    [("resources.gpus", 1), ("device", "cuda"), ("resources.workers", 3), ("resources.cpus", 3)],
)
def test_rejects_unsatisfiable_resource_request(execute_runs, tmp_path, key, value):
    with pytest.raises(InputError, match=f"{key}={value} asks for .* has 2 CPUs and 0 GPUs"):
        execute_runs([create_stub_run("never", tmp_path)], {key: value})
    assert count_attempts(tmp_path, "never") == 0


def test_oversized_run_aborts_grid_but_not_search(execute_runs, tmp_path):
    small, large = create_stub_run("small", tmp_path), create_stub_run("large", tmp_path)
    large = replace(large, training=replace(large.training, cost=Cost(memory=2**60)))
    with pytest.raises(InputError, match="GiB of memory"):
        execute_runs([small, large])
    assert count_attempts(tmp_path, "small") == 0
    results = execute_runs([small, large], search="optuna")
    assert (results["small"].error, count_attempts(tmp_path, "large")) == (None, 0)
    assert "GiB of memory" in results["large"].error


def test_unwritable_store_aborts_sweep(execute_runs, paths, tmp_path):
    Path(paths.store).mkdir()
    Path(paths.store, "runs").symlink_to("nowhere")
    with pytest.raises(StoreError, match=r"^The store .* --store\.$"):
        execute_runs([create_stub_run("a", tmp_path), create_stub_run("b", tmp_path)])
    assert count_attempts(tmp_path, "a") == count_attempts(tmp_path, "b") == 4


def test_timeout_fails_only_the_hanging_member_of_a_pack(execute_runs, tmp_path):
    runs = [create_stub_run("hanging", tmp_path, "hang"), create_stub_run("ok", tmp_path)]
    results = execute_runs(runs, {"resources.timeout": 0.5})
    assert results["hanging"].error == "The run exceeded resources.timeout=0.5 seconds."
    assert results["ok"].error is None
