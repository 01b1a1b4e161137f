import time

from ray_fair.engine.worker import Worker, create_failed_result
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import load_space
from ray_fair.storage import heartbeat
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from tests.conftest import wait_until


def test_status_distinguishes_the_four_states(cli, paths, write_space, monkeypatch):
    monkeypatch.setattr(heartbeat, "_HEARTBEAT_INTERVAL_SECONDS", 0.05)
    space, store = write_space(seeds="1-4"), Store(paths.store)
    assert cli("status", space).out == "study: 0 done, 0 running, 0 failed, 4 pending\n"
    runs = plan_grid(load_space(space), DatasetCache(paths, store).prepare_dataset)
    done, retried, failed, _ = (run.training for run in runs)
    Worker(store, "cpu").train_pack([done])
    for training in (retried, failed):
        store.save_failure(
            training.key, create_failed_result(training, "ValueError: broken\nTraceback")
        )
    with heartbeat.start_heartbeat(store.files) as running:
        running.add(retried.key)
        wait_until(lambda: heartbeat.read_running_keys(store.files))
        assert cli("status", space).out.splitlines() == [
            "study: 1 done, 1 running, 1 failed, 1 pending",
            "running:",
            f"  {runs[1].name} seed=2",
            "failed: ValueError: broken",
            f"  {runs[2].name} seed=3",
        ]

    stale_heartbeat = {"time": time.time() - 61, "running": [retried.key]}
    store.files.write_json("live/killed.json", stale_heartbeat)
    assert "1 done, 0 running, 2 failed, 0 pending" in cli("status", space, "--seeds=1-3").out
