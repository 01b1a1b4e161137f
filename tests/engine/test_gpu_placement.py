"""Device selection and GPU assignment on a Ray node that declares two GPUs."""

import os
from pathlib import Path

import pytest

from ray_fair.core.errors import InputError
from ray_fair.engine.cuda import find_cuda_problem
from ray_fair.engine.ray.allocation import Allocation
from ray_fair.engine.ray.cluster import connect_to_cluster
from ray_fair.engine.worker import Worker
from ray_fair.spaces.keys import Resources
from ray_fair.storage.store import Store
from tests.conftest import start_ray_head
from tests.engine import stubs

pytestmark = pytest.mark.ray


class ProcessRecordingWorker(Worker):
    """Records the process id and the visible GPU of each stage, and computes nothing."""

    def compute_with_bisection(self, pack):
        path = Path(self.store.location, f"{pack[0].name}.process")
        path.write_text(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}")
        return {}


@pytest.fixture(scope="module")
def _two_gpu_head():
    with start_ray_head("--num-cpus=1", "--num-gpus=2", "--include-dashboard=false") as address:
        yield address


@pytest.fixture
def connect_to_gpu_node(_two_gpu_head, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", _two_gpu_head)

    def create_worker(allocation):
        return Worker(Store(str(tmp_path)), allocation.device)

    return lambda settings: connect_to_cluster(Resources.model_validate(settings), create_worker)


def test_unusable_gpu_selects_cpu_unless_requested(connect_to_gpu_node):
    if not find_cuda_problem():
        pytest.skip("torch can use this machine's GPU")
    with connect_to_gpu_node({}) as allocations:
        assert (allocations.default.device, allocations.language_model.device) == ("cpu", "cpu")
        for key, value in (("device", "cuda"), ("resources.gpus", 0.5)):
            with (
                pytest.raises(InputError, match=f"{key}={value} asks for a GPU, but torch"),
                connect_to_gpu_node({key: value}),
            ):
                pass


def test_each_gpu_task_gets_a_new_process(connect_to_gpu_node, tmp_path):
    with connect_to_gpu_node({"device": "cpu"}):
        from ray_fair.engine.ray.stage_runner import StageRunner

        runner = StageRunner(ProcessRecordingWorker(Store(str(tmp_path)), "cuda"), retry_count=0)
        for index, gpu_fraction in enumerate((0.5, 0.5, 1)):
            allocation = Allocation(cpu_count=1, gpus=gpu_fraction, worker_count=1, slot_count=1)
            assert (
                runner.run_pack([stubs.create_stub_stage(f"stage_{index}", tmp_path)], allocation)
                == {}
            )
    records = [path.read_text().split() for path in tmp_path.glob("*.process")]
    assert len({process_id for process_id, _ in records}) == 3
    assert {gpu_index for _, gpu_index in records} <= {"0", "1"}
