"""Checkpoints, timing and memory of packs, in this process."""

import time
import weakref

import numpy as np
import pytest
import torch

from ray_fair.core.stages import RunOutput, Stage, StageContext, StageOutput, compute_outputs
from ray_fair.engine.worker import Worker
from ray_fair.storage.store import Store
from tests.engine.stubs import create_packed_stage, create_stub_run
from tests.harness import needs_cuda


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def create_stages(entry, stage_count, monkeypatch, pack="pack"):
    monkeypatch.setattr(Stage, "load_entry", lambda self: entry)
    common_fields = {"name": "stage", "entry": "patched", "version": 1, "pack": pack}
    return [Stage(**common_fields, settings={"index": index}) for index in range(stage_count)]


def list_checkpoints(store):
    return [name for name in store.files.list_file_sizes("stages") if "checkpoint" in name]


class InterruptedEntry:
    """An entry point that saves a checkpoint in four contexts. The first call is interrupted."""

    def __init__(self):
        self.loaded_indices = []

    def __call__(self, context, pack=None, **arguments):
        first_context, last_context = (
            context.create_part_context(0, is_last=False),
            context.create_part_context(1, is_last=True),
        )
        contexts = [
            context,
            first_context,
            first_context.create_part_context(1, is_last=True),
            last_context,
        ]
        assert [part_context.is_last for part_context in contexts] == [True, False, False, True]
        states = [part_context.load_checkpoint() for part_context in contexts]
        self.loaded_indices.append([state and int(state["index"]) for state in states])
        for index, part_context in enumerate(contexts):
            part_context.save_checkpoint({"index": np.array(index)})
        if len(self.loaded_indices) == 1:
            raise KeyboardInterrupt
        return [StageOutput({})] * len(pack) if pack else StageOutput({})


@pytest.mark.parametrize(("pack_key", "stage_count"), [(None, 1), ("pack", 1), ("pack", 3)])
def test_each_part_resumes_from_separate_checkpoint(pack_key, stage_count, store, monkeypatch):
    entry = InterruptedEntry()
    stages = create_stages(entry, stage_count, monkeypatch, pack_key)
    with pytest.raises(KeyboardInterrupt):
        Worker(store, "cpu").compute_pack(stages)
    assert len(list_checkpoints(store)) == 4
    Worker(store, "cpu").compute_pack(stages)
    assert entry.loaded_indices == [[None] * 4, [0, 1, 2, 3]]
    assert not list_checkpoints(store)


def test_checkpoint_key_depends_on_members_and_order(store, monkeypatch):
    entry = InterruptedEntry()
    stages = create_stages(entry, 3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        Worker(store, "cpu").compute_pack(stages)
    for other_pack in (stages[::-1], stages[:2]):
        Worker(store, "cpu").compute_pack(other_pack)
    assert entry.loaded_indices == [[None] * 4] * 3


def test_stages_of_partially_stored_pack_are_missing(store, tmp_path, monkeypatch):
    stages = [create_packed_stage(name, tmp_path) for name in "ab"]
    trainings = [create_stub_run(stage.name, tmp_path, stage=stage).training for stage in stages]

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Store, "mark_pack_complete", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            Worker(store, "cpu").compute_pack(stages)
    assert store.find_missing_stages(trainings) == stages
    Worker(store, "cpu").compute_pack(stages)
    assert store.find_missing_stages(trainings) == []


def test_pack_time_is_divided_among_stages(store, monkeypatch):
    clock_seconds = [1000.0]

    def compute_pack(context, pack):
        clock_seconds[0] += 60
        return [StageOutput({})] * len(pack)

    monkeypatch.setattr(time, "time", lambda: clock_seconds[0])
    stages = create_stages(compute_pack, 4, monkeypatch)
    Worker(store, "cpu").compute_pack(stages)
    assert [store.read_stage_result(stage.key).seconds for stage in stages] == [15] * 4


def test_entry_must_return_one_output_per_stage(monkeypatch):
    stages = create_stages(lambda context, pack: [StageOutput({})], 2, monkeypatch)
    with pytest.raises(ValueError, match="returned 1 outputs for 2 stages"):
        compute_outputs(StageContext(), stages, lambda parent: None)


def test_failed_pack_tensors_are_freed_before_bisection(store, tmp_path, monkeypatch):
    references, live_counts = [], []

    def train_pack(context, pack):
        live_counts.append(sum(reference() is not None for reference in references))
        tensor = torch.zeros(1)
        tensor.cycle = tensor
        references.append(weakref.ref(tensor))
        context.save_checkpoint({})
        if len(pack) > 1 or pack[0]["name"] == "b":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        del tensor.cycle
        return [RunOutput()]

    monkeypatch.setattr(Stage, "load_entry", lambda self: train_pack)
    pack = [create_stub_run(name, tmp_path).training for name in "ab"]
    Worker(store, "cpu").train_with_bisection(pack)
    assert live_counts == [0, 0, 0]
    assert store.has_finished(pack[0].key)
    assert store.read_run_result(pack[1].key).error.startswith("The GPU ran out of memory")
    assert not list_checkpoints(store)


@needs_cuda
def test_gpu_out_of_memory_bisects_pack_and_releases_memory(store, monkeypatch):
    worker = Worker(store, "cuda")
    member_bytes = 2**28

    def compute_pack(context, pack):
        buffer = torch.empty(member_bytes, dtype=torch.uint8, device="cuda")
        if len(pack) > 2:
            torch.empty(2 * worker.get_gpu_memory(), dtype=buffer.dtype, device="cuda")
        return [StageOutput({}, {"pack_size": len(pack)})] * len(pack)

    stages = create_stages(compute_pack, 4, monkeypatch)
    reserved_bytes = torch.cuda.memory_reserved()
    assert worker.compute_with_bisection(stages) == {}
    assert [store.read_stage_result(stage.key).metrics["pack_size"] for stage in stages] == [2] * 4
    assert torch.cuda.memory_reserved() <= reserved_bytes
