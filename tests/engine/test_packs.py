"""Packs of stages, and the placement of packs on GPUs, on real Ray with stub stages."""

import logging
import sys
from dataclasses import replace

import pytest

import ray_fair
from ray_fair.core.costs import Cost
from ray_fair.engine.executor import Executor
from ray_fair.engine.ray import scheduler
from ray_fair.spaces.space import load_space
from ray_fair.storage.store import Store
from tests.conftest import start_process, start_ray_head
from tests.engine.stubs import FakeGpuWorker, count_attempts, create_packed_stage, create_stub_run

pytestmark = pytest.mark.ray
GIB = 2**30


class FakeGpuExecutor(Executor):
    def _create_worker(self, allocation):
        return FakeGpuWorker(self._store, allocation.device)


@pytest.fixture
def store(paths):
    return Store(paths.store)


@pytest.fixture
def execute_dependents(paths, store, write_space, tmp_path):
    """A function that executes one dependent run for each stage, and returns their results."""

    def execute_runs(stages, fault=None):
        runs = [
            create_stub_run(f"run_{stage.name}", tmp_path, fault, stage=stage) for stage in stages
        ]
        runs = [
            replace(run, training=replace(run.training, cost=stage.cost))
            for run, stage in zip(runs, stages, strict=True)
        ]
        with FakeGpuExecutor(paths, load_space(write_space()), store) as executor:
            results = executor.execute(runs)
        return [results[run.training.key] for run in runs]

    return execute_runs


@pytest.fixture(scope="module")
def _two_gpu_head():
    with start_ray_head("--num-cpus=8", "--num-gpus=2", "--include-dashboard=false") as address:
        yield address


@pytest.fixture
def gpu_cluster(_two_gpu_head, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", _two_gpu_head)


def get_pack_sizes(store, stages):
    results = [store.read_stage_result(stage.key) for stage in stages]
    return [result and result.metrics["pack_size"] for result in results]


def test_member_failure_does_not_affect_its_pack(cluster, execute_dependents, store, tmp_path):
    faults = {"a": None, "b": "diverge", "c": None, "d": None}
    parents = [create_packed_stage(name, tmp_path, fault) for name, fault in faults.items()]
    children = [
        create_packed_stage(f"{stage.name}_child", tmp_path, parent=stage) for stage in parents
    ]
    errors = [result.error for result in execute_dependents(children)]
    assert errors == [None, "The b stage failed: it diverged", None, None]
    assert get_pack_sizes(store, parents) == [4, None, 4, 4]
    assert get_pack_sizes(store, children) == [3, None, 3, 3]
    attempt_counts = [count_attempts(tmp_path, stage.name) for stage in (*parents, *children)]
    assert attempt_counts == [1] * 5 + [0, 1, 1]


@pytest.mark.parametrize(
    ("fault", "reason"), [("raise", "ValueError: c is broken"), ("crash", "WorkerCrashedError")]
)
def test_failing_stage_pack_is_bisected(
    fault, reason, cluster, execute_dependents, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(scheduler, "RETRY_COUNT", 0)
    stages = [
        create_packed_stage(name, tmp_path, fault if name == "c" else None) for name in "abcd"
    ]
    errors = [result.error for result in execute_dependents(stages)]
    assert errors.pop(2).startswith(f"The c stage failed: {reason}")
    assert errors == [None] * 3
    assert get_pack_sizes(store, stages) == [2, 2, None, 1]


def test_stage_packs_are_formed_from_whole_plan(cluster, execute_dependents, store, tmp_path):
    stages = [create_packed_stage(name, tmp_path) for name in "abcdef"]
    execute_dependents(stages[:2])
    execute_dependents(stages)
    assert get_pack_sizes(store, stages) == [2, 2, 1, 3, 3, 3]
    assert [count_attempts(tmp_path, stage.name) for stage in stages] == [1] * 6


def create_gpu_stages(stage_count, member_memory, directory, fault=None):
    stages = [
        create_packed_stage(f"stage_{index}", directory, fault) for index in range(stage_count)
    ]
    return [replace(stage, cost=Cost(device_memory=member_memory)) for stage in stages]


def test_ten_seeds_use_both_gpus(gpu_cluster, execute_dependents, store, tmp_path):
    stages = create_gpu_stages(10, GIB, tmp_path, "barrier")
    run_results = execute_dependents(stages, "barrier")
    for results in (run_results, [store.read_stage_result(stage.key) for stage in stages]):
        assert [result.metrics["pack_size"] for result in results] == [5] * 10
        assert {result.metrics["gpu_index"] for result in results} == {0, 1}


def test_queried_gpu_memory_limits_pack_size(gpu_cluster, execute_dependents, store, tmp_path):
    # A quarter of 100 GiB, minus the reserved memory, fits two members of 9 GiB.
    stages = create_gpu_stages(6, 9 * GIB, tmp_path)
    assert [result.metrics["pack_size"] for result in execute_dependents(stages)] == [2] * 6
    assert get_pack_sizes(store, stages) == [2] * 6


def test_member_larger_than_gpu_share_runs(gpu_cluster, execute_dependents, tmp_path):
    results = execute_dependents(create_gpu_stages(2, 500 * GIB, tmp_path))
    assert [(result.error, result.metrics["pack_size"]) for result in results] == [(None, 1)] * 2


def test_eight_workers_and_a_reader_cause_no_database_lock(
    gpu_cluster, paths, store, write_space, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("ray_fair"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "ray_fair")
    runs = [create_stub_run("stub", tmp_path, seed=seed) for seed in range(1, 25)]
    space = load_space(write_space({"device": "cpu", "resources.pack": 1}))
    script = "import ray_fair, time\nwhile len(ray_fair.load_results('study')) < 24: time.sleep(1)"
    with FakeGpuExecutor(paths, space, store) as executor:
        executor.execute(runs[:1])
        with start_process([sys.executable, "-c", script]) as reader:
            results = executor.execute(runs)
            executor.collect_records(runs)
            assert reader.wait(timeout=120) == 0
    assert [result.error for result in results.values()] == [None] * 24
    assert "8 concurrent workers" in caplog.text
    assert ray_fair.load_results("study")["seed"].tolist() == list(range(1, 25))
