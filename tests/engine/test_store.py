import json
import random
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ray_fair.core.errors import InputError
from ray_fair.core.results import Result
from ray_fair.core.stages import StageOutput
from ray_fair.engine.worker import Worker
from ray_fair.storage import store as store_module
from ray_fair.storage.cleanup import delete_entries, list_entries, select_with_dependents
from ray_fair.storage.filesystem import StoreFiles, StoreFormatError
from ray_fair.storage.store import Store
from tests.engine import stubs

FINISHED_RESULT = Result(name="stage", ended=0)


@pytest.fixture(params=["directory", "bucket"])
def store(request, tmp_path):
    return Store(f"{tmp_path}/a [b]" if request.param == "directory" else f"memory://{tmp_path}")


def has_newer_format(path):
    with suppress(KeyError, ValueError):
        return json.loads(path.read_bytes())["format"] > 1
    return False


def test_corrupted_file_never_reads_as_other_content(tmp_path):
    files, rng = StoreFiles(str(tmp_path)), random.Random(0)
    arrays, content = {"a": np.arange(50.0), "b/c": np.eye(3)}, {"score": 0.125, "seeds": [1, 2]}
    files.write_arrays("x.npz", arrays)
    files.write_json("x.json", content)
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for _ in range(600):
        for path, original in original_contents.items():
            corrupted, index = bytearray(original), rng.randrange(len(original))
            corrupted[index] ^= 1 << rng.randrange(8)
            path.write_bytes(rng.choice([corrupted, original[:index]]))
        if has_newer_format(tmp_path / "x.json"):
            with pytest.raises(StoreFormatError):
                files.read_json("x.json")
        else:
            assert files.read_json("x.json") in (None, content)
        loaded = files.read_arrays("x.npz")
        assert files.has_valid_arrays("x.npz") == (loaded is not None)
        if loaded is not None:
            np.testing.assert_equal(loaded, arrays)


def test_failed_write_preserves_previous_file(tmp_path):
    files = StoreFiles(str(tmp_path))
    files.write_arrays("x.npz", {"a": np.ones(2)})
    with pytest.raises(ValueError, match="allow_pickle"):
        files.write_arrays("x.npz", {"a": np.array([object()])})
    assert [path.name for path in tmp_path.iterdir()] == ["x.npz"]
    assert files.read_arrays("x.npz")["a"].tolist() == [1, 1]


def test_only_missing_or_corrupted_stages_are_computed(store, tmp_path):
    root = stubs.create_stub_stage("root", tmp_path)
    middle = stubs.create_stub_stage("middle", tmp_path, parent=root)
    trainings = [stubs.create_stub_run("run", tmp_path, stage=middle).training]
    assert store.find_missing_stages(trainings) == [root, middle]
    for stage in (root, middle):
        Worker(store, "cpu").compute_stage(stage)
    store.files.write_json(f"stages/{root.key}.npz", "corrupted")
    assert store.find_missing_stages(trainings) == []
    store.files.write_json(f"stages/{middle.key}.npz", "corrupted")
    assert store.find_missing_stages(trainings) == [root, middle]


def test_partially_stored_pack_is_not_finished(store, tmp_path, monkeypatch):
    pack = [stubs.create_stub_run(name, tmp_path).training for name in "abc"]
    keys = [training.key for training in pack]
    save_run = store.save_run

    def save_run_unless_last(key, result):
        if key == keys[-1]:
            raise KeyboardInterrupt
        save_run(key, result)

    with monkeypatch.context() as patch:
        patch.setattr(store, "save_run", save_run_unless_last)
        with pytest.raises(KeyboardInterrupt):
            Worker(store, "cpu").train_pack(pack)
    assert store.read_run_result(keys[0])
    assert store.read_finished_runs(keys) == {}
    Worker(store, "cpu").train_pack(pack)
    assert set(store.read_finished_runs(keys)) == set(keys)


def test_large_weights_are_stored_only_with_keeps_weights(store, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_SMALL_WEIGHTS_BYTES", 100)
    small, large = (stubs.create_stub_stage(name, tmp_path) for name in ("small", "large"))
    parent = replace(stubs.create_stub_stage("parent", tmp_path), keeps_weights=True)
    for stage, weight_count in ((small, 10), (large, 1000), (parent, 1000)):
        store.save_stage(
            stage, StageOutput({}, weights={"w": np.ones(weight_count)}), FINISHED_RESULT
        )
    assert [len(store.load_stage(stage).weights) for stage in (small, large, parent)] == [1, 0, 1]
    store.files.remove_file(f"stages/{parent.key}.weights.npz")
    assert [store.has_stage(stage) for stage in (small, large, parent)] == [True, True, False]


def test_deleting_stage_removes_only_its_dependents(store, tmp_path):
    root = stubs.create_stub_stage("root", tmp_path)
    left, right = (
        stubs.create_stub_stage(name, tmp_path, parent=root) for name in ("left", "right")
    )
    pack = [
        stubs.create_stub_run(stage.name, tmp_path, stage=stage).training for stage in (left, right)
    ]
    worker = Worker(store, "cpu")
    for stage in (root, left, right):
        worker.compute_stage(stage)
    worker.train_pack(pack)
    delete_entries(store, select_with_dependents(list_entries(store), left.key[:8]))
    assert {entry.key for entry in list_entries(store)} == {root.key, right.key, pack[1].key}
    assert set(store.read_finished_runs([pack[1].key])) == {pack[1].key}
    with pytest.raises(InputError, match="Did you mean right"):
        select_with_dependents(list_entries(store), "rihgt")
    delete_entries(store, select_with_dependents(list_entries(store), "root"))
    assert list_entries(store) == []


def test_store_opens_after_move(tmp_path):
    stage = stubs.create_stub_stage("stage", tmp_path)
    Worker(Store(str(tmp_path / "old")), "cpu").compute_stage(stage)
    moved_directory = Path(tmp_path / "old").rename(tmp_path / "new")
    assert Store(str(moved_directory)).load_stage(stage).arrays["depth"] == 1
