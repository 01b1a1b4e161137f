"""Train sweeps into a store on a GPU machine that has no Ray or MLflow, and time them.

    python -m benchmarks.without_ray --processes 8 "nifa_main --set dataset=dblp" ...

Each argument is what follows `ray-fair sweep`. Stages and packs equal the sweep's, and a pool
of processes shares the GPU. With the store copied to another machine, `ray-fair sweep` records the
runs there and trains nothing.
"""

import argparse
import multiprocessing
import shlex
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import replace

from ray_fair.cli.parser import build_parser
from ray_fair.cli.sweep import load_space_from_arguments
from ray_fair.core.errors import RunError
from ray_fair.core.paths import Paths
from ray_fair.core.stages import TrainingStage, list_ancestors
from ray_fair.engine.ray.cluster import Allocation
from ray_fair.engine.worker import Worker
from ray_fair.spaces.packs import build_pack_graph, filter_packs, form_packs
from ray_fair.spaces.plan import plan_grid
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store


def plan_packs(store, datasets, sweeps, capacity):
    """Return the packs of missing stages and unfinished runs, in the order of `sweeps`."""
    packs, seen_keys = [], set()
    for sweep in sweeps:
        space = load_space_from_arguments(build_parser().parse_args(["sweep", *shlex.split(sweep)]))
        trainings = [run.training for run in plan_grid(space, datasets.prepare_dataset)]
        seen_keys |= store.read_finished_runs(training.key for training in trainings).keys()
        unfinished = [training for training in trainings if training.key not in seen_keys]
        keys = {
            stage.key for stage in [*store.find_missing_stages(unfinished), *unfinished]
        } - seen_keys
        planned = [*list_ancestors(trainings), *trainings]
        packs += filter_packs(form_packs(planned, space.resources.pack, capacity), keys)
        seen_keys |= keys
    return packs


def compute_pack(worker, pack):
    """Compute `pack` into the store, and return the wall-clock seconds."""
    start_time = time.perf_counter()
    if isinstance(pack[0], TrainingStage):
        worker.train_with_bisection(pack)
    elif failures := worker.compute_with_bisection(pack):
        raise RunError(next(iter(failures.values())))
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    paths, start_time = Paths.resolve(), time.perf_counter()
    store = Store(paths.store, paths.home)
    worker, capacity = Worker(store, arguments.device, 1), None
    if arguments.device == "cuda":
        allocation = Allocation(1, 1 / arguments.processes, 1, arguments.processes, gpu_count=1)
        capacity = replace(allocation, gpu_memory=worker.get_gpu_memory()).gpu_capacity
    packs = plan_packs(store, DatasetCache(paths, store), arguments.sweeps, capacity)
    graph, ready, running, done_count = build_pack_graph(packs), [], {}, 0
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        while graph.is_active():
            ready = sorted([*ready, *graph.get_ready()])
            while ready and len(running) < arguments.processes:
                index = ready.pop(0)
                running[pool.submit(compute_pack, worker, packs[index])] = index
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, done_count = running.pop(future), done_count + 1
                graph.done(index)
                first_stage = packs[index][0]
                name = (
                    f"{len(packs[index])} × {first_stage.settings.get('model', first_stage.name)}"
                )
                status = future.exception() or f"{future.result():.1f} s"
                progress = f"{done_count}/{len(packs)} at {time.perf_counter() - start_time:.0f} s"
                print(f"{progress}: {name}, {status}", flush=True)


if __name__ == "__main__":
    main()
