"""A store shared by several nodes or sweeps, and a full disk."""

import errno
import pickle
import resource
from dataclasses import replace

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ray_fair.core.errors import InputError, RunError, StoreError
from ray_fair.core.results import Result
from ray_fair.core.stages import StageOutput
from ray_fair.engine.worker import Worker, create_failed_result
from ray_fair.link.lm.resolution import resolve_model
from ray_fair.storage.filesystem import StoreFiles
from ray_fair.storage.locations import create_store_error
from ray_fair.storage.model_cache import download_stage_model, publish_models
from ray_fair.storage.store import Store
from tests.engine import stubs


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """An in-memory store whose file metadata includes `mtime`, as a real bucket's does."""
    get_info = MemoryFileSystem.info

    def get_info_with_mtime(filesystem, path, **options):
        info = get_info(filesystem, path, **options)
        return info | {"mtime": filesystem.modified(path)} if info["type"] == "file" else info

    monkeypatch.setattr(MemoryFileSystem, "info", get_info_with_mtime)
    return StoreFiles(f"memory://{tmp_path}", tmp_path)


def test_downloads_again_only_if_file_changed_or_cache_is_corrupt(bucket):
    bucket.write_arrays("x.npz", {"a": np.ones(2)})
    cached_path = bucket.download_to_cache("x.npz")
    download_mtime = cached_path.stat().st_mtime_ns
    unpickled = pickle.loads(pickle.dumps(bucket))
    assert unpickled.read_arrays("x.npz")["a"].tolist() == [1, 1]
    assert cached_path.stat().st_mtime_ns == download_mtime
    bucket.write_arrays("x.npz", {"a": np.zeros(2)})
    assert unpickled.read_arrays("x.npz")["a"].tolist() == [0, 0]
    cached_path.write_text("corrupt")
    assert unpickled.read_arrays("x.npz")["a"].tolist() == [0, 0]
    bucket.remove_file("x.npz")
    assert unpickled.read_arrays("x.npz") is None


def test_corrupt_model_is_detected_and_uploaded_again(bucket, tmp_path):
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    (model_directory / "config.json").write_text('{"hidden_size": 8, "num_hidden_layers": 1}')
    for name in ("vocab.txt", "model.safetensors"):
        (model_directory / name).write_text(name)
    source = resolve_model(str(model_directory))
    stage = replace(stubs.create_stub_stage("read", tmp_path), hints={"lm_source": source})
    publish_models(bucket, [stage])
    bucket.write_json(f"models/{source.identity}/model.safetensors", "corrupt")
    with pytest.raises(RunError, match="Run the command again"):
        download_stage_model(bucket, stage)
    publish_models(bucket, [stage])
    model_directory.rename(tmp_path / "moved")
    local_stage = download_stage_model(bucket, stage)
    assert local_stage.key == stage.key
    assert resolve_model(local_stage.hints["lm_source"].name).identity == source.identity


def test_second_sweep_does_not_overwrite_finished_results(tmp_path):
    store, stage = Store(str(tmp_path / "store")), stubs.create_stub_stage("stage", tmp_path)
    for value in (1, 2):
        store.save_stage(stage, StageOutput({"a": np.array(value)}), Result(name="stage", ended=0))
    assert store.load_stage(stage).arrays["a"] == 1
    training = stubs.create_stub_run("run", tmp_path).training
    Worker(store, "cpu").train_pack([training])
    store.save_failure(training.key, create_failed_result(training, "Its worker was lost."))
    assert store.read_finished_runs([training.key])


def test_failed_write_raises_store_error_and_keeps_previous_file(tmp_path):
    files = StoreFiles(str(tmp_path))
    files.write_arrays("x.npz", {"a": np.ones(2)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(StoreError, match=r"cannot be written on .*: File too large"):
            files.write_arrays("x.npz", {"a": np.ones(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npz"]
    assert files.read_arrays("x.npz")["a"].tolist() == [1, 1]
    error = create_store_error("store", "written", OSError(errno.ENOSPC, "Full"))
    assert "Free some space" in str(error)


def test_rejects_password_in_bucket_uri_without_printing_it():
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID") as error:
        StoreFiles("s3://ann:hunter2@bucket/store")
    assert "hunter2" not in str(error.value)
