"""A real sweep through Ray on a GPU."""

import pytest

import ray_fair
from tests.conftest import start_ray_head
from tests.harness import needs_cuda

MODELS = ["gcn", "sgc", "gat", "fairgnn", "fairvgnn"]
SETTINGS = {
    "model": MODELS,
    "model.epochs": 40,
    "model.estimator_epochs?": 30,
    "attack": ["none", "nifa"],
    "attack.rounds?": 2,
    "attack.steps?": 5,
    "attack.uncertainty_steps?": 5,
}
SEED_COUNT = 3


@needs_cuda
@pytest.mark.ray
def test_sweep_trains_on_gpu_and_rerun_reuses_results(cli, write_space, monkeypatch):
    space = write_space(SETTINGS, seeds=f"1-{SEED_COUNT}")
    with start_ray_head("--num-cpus=4", "--num-gpus=1", "--include-dashboard=false") as address:
        monkeypatch.setenv("RAY_ADDRESS", address)
        first, second = (cli("sweep", space) for _ in range(2))
    run_count = len(MODELS) * len(SETTINGS["attack"]) * SEED_COUNT
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert f"Trained {run_count} of {run_count} runs" in first.out + first.err
    assert "capture failed" not in first.out + first.err
    assert "Nothing to do" in second.out + second.err
    runs = ray_fair.load_results("study")
    assert len(runs) == run_count
    assert set(runs["status"]) == {"finished"}
    assert set(runs["device"]) == {"cuda"}
