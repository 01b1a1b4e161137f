"""FairTAG's stages on Ray Train, with the tiny encoder."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ray_fair
from ray_fair.core.costs import Cost
from ray_fair.core.errors import InputError
from ray_fair.engine.preflight import run_preflight_checks
from ray_fair.engine.ray.cluster import connect_to_cluster
from ray_fair.engine.worker import Worker
from ray_fair.spaces.keys import Resources
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space
from ray_fair.storage import store as store_module
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from tests.engine import stubs

SETTINGS = {
    "dataset": "synthetic_text",
    "dataset.nodes": 100,
    "encoder": "simteg",
    "encoder.lm": "tiny",
    "encoder.precision": "float32",
    "encoder.epochs": 3,
    "encoder.lr": 0.003,
    "encoder.batch_size": 64,
    "encoder.micro_batch_tokens": 512,
    "decoder": "head",
}


def run_fine_tuning_on_ray(stage, store, worker_count):
    """Compute `stage` with `worker_count` workers, and return its error message or None."""
    worker = Worker(store, "cpu", 1)
    resources = Resources.model_validate({"resources.workers": worker_count})
    with connect_to_cluster(resources, lambda _: worker) as allocations:
        from ray_fair.engine.ray.scheduler import compute_stages

        ((_, message),) = compute_stages([[stage]], worker, allocations, lambda _: None)
    return message


def test_two_workers_match_one_after_worker_is_killed(cluster, paths, tmp_path):
    store = Store(paths.store)
    (run,) = plan_grid(
        create_single_run_space(SETTINGS, 1), DatasetCache(paths, store).prepare_dataset
    )
    stage = run.training.parents["embeddings"]
    expected_weights = Worker(store, "cpu", 1).compute_stage(stage).weights
    hints = {**stage.hints, "directory": str(tmp_path), "entry": stage.entry}
    entry = f"{stubs.__name__}:crash_after_first_checkpoint"
    crashing_stage = replace(stage, name="crashing", entry=entry, hints=hints)
    assert run_fine_tuning_on_ray(crashing_stage, store, worker_count=2) is None
    attempt_counts = [
        stubs.count_attempts(tmp_path, name) for name in ("killed", "fresh", "resumed")
    ]
    assert attempt_counts == [1, 2, 2]
    weights = store.load_stage(crashing_stage).weights
    assert weights.keys() == expected_weights.keys()
    for name, expected in expected_weights.items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-4, err_msg=name)
    expected_curves = store.read_stage_result(stage.key).curves
    assert store.read_stage_result(crashing_stage.key).curves.keys() == expected_curves.keys()
    assert not list(Path(store.location).glob("stages/*.checkpoint.npz"))


def test_stage_exception_is_reported_without_retry(cluster, paths, tmp_path):
    stage = replace(stubs.create_stub_stage("broken", tmp_path, "raise"), fine_tunes=True)
    message = run_fine_tuning_on_ray(stage, Store(paths.store), worker_count=1)
    assert "ValueError: broken is broken" in message
    assert stubs.count_attempts(tmp_path, "broken") == 1


def test_export_recomputes_weights_that_were_not_stored(cli, paths, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(store_module, "MAX_SMALL_WEIGHTS_BYTES", 0)
    overrides = {"encoder": "fairtag_no_fsed", "encoder.epochs": 1, "encoder.anpo_epochs": 1}
    ray_fair.run(SETTINGS | overrides)
    assert len(list(Path(paths.store).glob("stages/*.weights.npz"))) == 1
    run_id = ray_fair.load_results("single_runs")["run_id"].item()
    mtimes = {path: path.stat().st_mtime_ns for path in Path(paths.store).glob("stages/*")}
    output_directory = tmp_path / "out"
    result = cli("export", run_id, "--out", output_directory)
    assert (result.status, "differ" in result.err) == (0, False)
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}
    model = transformers.AutoModel.from_pretrained(output_directory / "model")
    transformers.AutoTokenizer.from_pretrained(output_directory / "model")
    assert np.load(output_directory / "embeddings.npy").shape == (100, model.config.hidden_size)
    assert cli("export", run_id, "--out", output_directory).status == 2


def test_weeks_of_cpu_time_require_explicit_device(tmp_path):
    cost = Cost(seconds=60 * 24 * 3600)
    stages = [replace(stubs.create_stub_stage("oracle", tmp_path), cost=cost, fine_tunes=True)]
    with pytest.raises(InputError, match=r"30 days on 2 CPUs.*--profile cpu"):
        run_preflight_checks(stages, Resources(), "cpu", 2)
    run_preflight_checks(stages, Resources(device="cpu"), "cpu", 2)
    run_preflight_checks(stages, Resources(), "cuda", 2)
