"""Times one stage of a sweep in-process, in the packs that the planner forms.

As a script, this module reads a JSON request from standard input and prints the timings as JSON.
`benchmarks.methods --baseline` times another checkout that way, so keep both formats stable.
"""

import json
import math
import re
import sys
from copy import copy
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import ray_fair
from benchmarks.timing import measure_seconds
from ray_fair.data.dataset import Dataset
from ray_fair.data.sources import load_dataset
from ray_fair.pipelines import link_plan, node_plan
from ray_fair.spaces.packs import form_packs
from tests.harness import InMemoryRunner

MAX_GROWTH_FACTOR = 16


@dataclass(frozen=True)
class Workload:
    """One stage to time, and the parameters that determine its duration."""

    values: dict
    """The configuration, as in a search space."""
    path: tuple
    """The roles that lead from a run to the timed stage. Empty for the training itself."""
    step_counts: dict
    """The full value of each key that the stage's time is linear in."""
    stops_early: bool = False
    """If true, `step_counts` holds a typical epoch count, which shortened runs are scaled to."""


@dataclass(frozen=True)
class Timing:
    """The result of timing a `Workload`."""

    seconds_per_run: float
    measured_fraction: float
    """The smallest fraction of a step count that was run. The rest is extrapolated."""
    pack_size: int
    epoch_count: float | None = None
    """The mean epoch count of the runs, if they stopped early."""


def create_runner(dataset, name, values, device="cpu"):
    """Return an in-memory runner for `dataset`, with the planner that `values` requires."""
    return InMemoryRunner(dataset, link_plan if "decoder" in values else node_plan, name, device)


class SweepTimer:
    """Times `workload` for `seed_count` seeds. `capacity` limits the pack size on a GPU."""

    def __init__(self, runner, workload, seed_count, capacity=None):
        self.runner, self.workload, self.seed_count = runner, workload, seed_count
        self.capacity = capacity
        # On CUDA the second epoch is captured, and the estimator's epoch has ten steps.
        epoch_count = 1 if runner.context.device == "cpu" else 2
        self.min_step_counts = {
            key: min(count, epoch_count * (10 if key.endswith("estimator_epochs") else 1))
            for key, count in workload.step_counts.items()
        }

    def measure(self, budget_seconds, allow_early_stopping=True):
        """Return the `Timing`, extrapolated if a full-length pack exceeds `budget_seconds`."""
        self.warm_up()
        if math.isfinite(budget_seconds):
            timing = self.extrapolate_timing(budget_seconds / 2)
            if timing.seconds_per_run * timing.pack_size > budget_seconds:
                return timing
        stops_early = self.workload.stops_early and allow_early_stopping
        elapsed_seconds, outputs = 0, []
        packs = self.plan_packs({} if stops_early else self.workload.step_counts)
        for pack in packs:
            pack_seconds, pack_outputs = self.time_pack(pack)
            elapsed_seconds, outputs = elapsed_seconds + pack_seconds, outputs + pack_outputs
            if elapsed_seconds + pack_seconds > budget_seconds:
                break
        curves = [output.curves["val_accuracy"] for output in outputs] if stops_early else []
        epoch_count = sum(map(len, curves)) / len(curves) if curves else None
        return Timing(elapsed_seconds / len(outputs), 1, len(packs[0]), epoch_count)

    def warm_up(self):
        """Load the method's modules and kernels, on a small generated graph."""
        dataset = load_dataset("synthetic_social", nodes=200, features=32, labelled=1.0)
        runner = create_runner(dataset, "warm_up", self.workload.values, self.runner.context.device)
        timer = SweepTimer(runner, self.workload, 1)
        timer.time_pack(timer.plan_packs(timer.min_step_counts)[0])

    def extrapolate_timing(self, budget_seconds):
        """Time the first pack at the minimum step counts, then with each count raised in turn."""

        def time_first_pack(step_counts):
            return self.time_pack(self.plan_packs(self.min_step_counts | step_counts)[0])[0]

        total_seconds = base_seconds = time_first_pack({})
        fraction, target_seconds = 1, budget_seconds / max(1, len(self.min_step_counts))
        # The added steps must take longer than the noise in the set-up time.
        target_seconds = np.clip(base_seconds, target_seconds, 4 * target_seconds)
        for key, full_count in self.workload.step_counts.items():
            step_count = min_count = self.min_step_counts[key]
            extra_seconds = 0
            while step_count < full_count and (
                step_count == min_count or extra_seconds < target_seconds / 2
            ):
                factor = target_seconds / max(
                    base_seconds if step_count == min_count else extra_seconds, 1e-6
                )
                step_count = min(
                    full_count, round(step_count * np.clip(factor, 2, MAX_GROWTH_FACTOR))
                )
                extra_seconds = max(0, time_first_pack({key: step_count}) - base_seconds)
            total_seconds += (
                extra_seconds * (full_count - min_count) / max(1, step_count - min_count)
            )
            fraction = min(fraction, step_count / full_count)
        pack_size = len(self.plan_packs(self.min_step_counts)[0])
        return Timing(total_seconds / pack_size, fraction, pack_size)

    def plan_packs(self, step_counts):
        values = self.workload.values | step_counts
        if self.workload.stops_early and step_counts:
            values["model.min_epochs"] = step_counts["model.epochs"]
        stages = [self.runner.plan(values, seed) for seed in range(1, self.seed_count + 1)]
        for role in self.workload.path:
            stages = [stage.parents[role] for stage in stages]
        return form_packs(stages, None, self.capacity)

    def time_pack(self, pack):
        """Return the seconds and the results. Parent stages are computed beforehand."""
        runner, results = self.runner, []
        for stage in pack:
            stage.build_arguments(runner.get_output)
        # Caches are keyed by an output's identity, so copies include set-up in each pack's time.
        runner.outputs = {key: copy(output) for key, output in runner.outputs.items()}
        compute_pack = runner.compute_pack if self.workload.path else runner.train
        elapsed_seconds = measure_seconds(lambda: results.extend(compute_pack(pack)), warm_up=False)
        for result in results:
            if error := result if isinstance(result, Exception) else getattr(result, "error", None):
                raise RuntimeError(str(error))
        return elapsed_seconds, results


def get_peak_memory():
    """Return this process's peak resident bytes, on Linux. `ru_maxrss` includes the parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    request = json.load(sys.stdin)
    if Path(ray_fair.__file__).parents[1] != Path.cwd():
        sys.exit(f"{Path.cwd()} is not a checkout of ray_fair.")
    dataset, timings = Dataset.from_arrays(dict(np.load(request["dataset_path"]))), []
    for fields in request["workloads"]:
        runner = create_runner(dataset, request["dataset_name"], fields["values"])
        timer = SweepTimer(runner, Workload(**fields), request["seed_count"])
        # Unless both checkouts run at full length, they must be scaled to equal epoch counts.
        timings.append(asdict(timer.measure(request["budget"], math.isinf(request["budget"]))))
    print(json.dumps({"timings": timings, "peak_memory": get_peak_memory()}))


if __name__ == "__main__":
    main()
