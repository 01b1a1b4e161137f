"""A simulation of a sweep's utilization of 64 GPUs, which are only declared to Ray.

The executor, Ray, Tune, the store and MLflow are real, and the workload sleeps. There are 256
stages of 60 to 180 s, then 2,048 runs of 20 to 100 s, each on a whole GPU. Their cost estimates are
wrong by up to a factor of 2. Utilization is the total sleep time divided by 64 times the sweep's
duration, from connecting to Ray to the last record. The script takes 45 minutes and 12 GiB.
"""

import os
import random
import time
from itertools import pairwise

from benchmarks import sleep_stages
from ray_fair.core.costs import Cost
from ray_fair.core.paths import Paths
from ray_fair.core.stages import Stage, TrainingStage
from ray_fair.engine.executor import Executor
from ray_fair.spaces.plan import Run
from ray_fair.spaces.space import create_single_run_space
from ray_fair.storage.store import Store
from tests.conftest import pytest_unconfigure, start_ray_head

GPU_COUNT = 64
STAGE_COUNT = 256
RUNS_PER_STAGE = 8


class SleepingExecutor(Executor):
    def _create_worker(self, allocation):
        return sleep_stages.SleepingWorker(self._store, "cuda")


def plan_workload():
    """Return the stages and the runs of the simulation."""
    rng, stages, runs = random.Random(0), [], []

    def sample_settings_and_cost(min_seconds, max_seconds):
        seconds = rng.uniform(min_seconds, max_seconds)
        estimate = Cost(seconds=seconds * 2 ** rng.uniform(-1, 1))
        return {"settings": {"seconds": seconds}, "cost": estimate}

    for seed in range(STAGE_COUNT):
        stage_fields = {
            "name": "sleep",
            "version": 1,
            "entry": f"{sleep_stages.__name__}:compute_stage",
        }
        stages.append(Stage(**stage_fields, **sample_settings_and_cost(60, 180)))
        stage_fields |= {
            "entry": f"{sleep_stages.__name__}:train_pack",
            "parents": {"stage": stages[-1]},
        }
        for name in map(str, range(RUNS_PER_STAGE)):
            training = TrainingStage(
                **stage_fields, **sample_settings_and_cost(20, 100), split=seed, pack=name
            )
            identity = {"name": name, "configuration_key": name, "data_checksum": ""}
            runs.append(Run(values={"model": name}, seed=seed, training=training, **identity))
    return stages, runs


def main():
    print(__doc__)
    stages, runs = plan_workload()
    space = create_single_run_space(
        {"dataset": "synthetic_social", "model": "gcn", "resources.gpus": 1}, 1
    )
    paths = Paths.resolve()
    store = Store(paths.store)
    with start_ray_head(
        f"--num-cpus={GPU_COUNT}", f"--num-gpus={GPU_COUNT}", "--include-dashboard=false"
    ) as address:
        os.environ["RAY_ADDRESS"], start_time = address, time.time()
        with SleepingExecutor(paths, space, store) as executor:
            results = executor.execute(runs)
            assert len(executor.collect_records(runs)) == len(runs)
            elapsed_seconds = time.time() - start_time
    all_results = [*(store.read_stage_result(stage.key) for stage in stages), *results.values()]
    intervals = sorted(
        tuple(result.metrics[name] for name in ("gpu", "start", "end")) for result in all_results
    )
    assert all(
        earlier[0] != later[0] or earlier[2] <= later[1] for earlier, later in pairwise(intervals)
    )
    utilization = sum(end - start for _, start, end in intervals) / GPU_COUNT / elapsed_seconds
    used_gpu_count = len({gpu for gpu, _, _ in intervals})
    print(
        f"{used_gpu_count} GPUs: {utilization:.1%} utilization over {elapsed_seconds / 60:.1f} min."
    )
    pytest_unconfigure()


if __name__ == "__main__":
    main()
