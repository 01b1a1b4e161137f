"""The two tables of `benchmarks.methods`: against plain PyG, and against another checkout."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.cases import list_workloads
from benchmarks.plain_timing import PlainTimer
from benchmarks.sweep_timing import SweepTimer, Timing
from ray_fair.engine.ray.cluster import Allocation

MAX_PLAIN_STEP_SECONDS = 0.2


def format_number(value):
    """Format `value` with three significant digits and no exponent."""
    return np.format_float_positional(value, 3, unique=False, fractional=False, trim="-")


def sum_seconds(timings):
    return sum(timing.seconds_per_run for timing in timings)


def format_measured_fraction(timings):
    return f"{format_number(100 * min(timing.measured_fraction for timing in timings))}%"


class PlainComparison:
    """Compares ray_fair with the reference implementations in `tests/oracles`."""

    columns = (
        "plain PyG, s per run",
        "ray_fair, s per run",
        "speed-up",
        "epochs",
        "ms per run and epoch",
        "runs per pack",
        "steps measured",
    )
    caption = (
        "ray_fair includes set-up and scoring. Where `steps measured` is under 100%, it is scaled "
        "from shorter runs of the first pack. Plain PyG has dense features and a cached sparse "
        "adjacency. It is timed on a few steps after a warm-up, "
        "and scaled to the same step counts. ≥ marks a plain time that excludes the edge search."
    )

    def __init__(self, device, seed_count):
        self.seed_count, self.capacity, self.timings = seed_count, None, {}
        if device == "cuda":
            gpu_memory = torch.cuda.get_device_properties(0).total_memory
            self.capacity = Allocation(1, 1, 1, 1, gpu_count=1, gpu_memory=gpu_memory).gpu_capacity

    def measure_row(self, runner, values, budget_seconds):
        workloads = list_workloads(runner, values)
        timings = [
            self.time_workload(runner, workload, budget_seconds / len(workloads))
            for workload in workloads
        ]
        ray_fair_seconds, step_counts = sum_seconds(timings), workloads[-1].step_counts
        epoch_count = timings[-1].epoch_count or step_counts.get(f"{next(iter(values))}.epochs")
        timer = PlainTimer(
            runner, self.seed_count, min(budget_seconds / 10, MAX_PLAIN_STEP_SECONDS)
        )
        plain_cell = ratio_cell = "n/a"
        if plain_timing := timer.measure(values, epoch_count):
            prefix = "≥ " if plain_timing.is_lower_bound else ""
            plain_cell = prefix + format_number(plain_timing.seconds_per_run)
            ratio_cell = (
                f"{prefix}{format_number(plain_timing.seconds_per_run / ray_fair_seconds)}×"
            )
        return (
            plain_cell,
            format_number(ray_fair_seconds),
            ratio_cell,
            f"{epoch_count:.0f}" if epoch_count else "",
            format_number(1000 * ray_fair_seconds / epoch_count) if epoch_count else "",
            " and ".join(str(timing.pack_size) for timing in timings),
            format_measured_fraction(timings),
        )

    def time_workload(self, runner, workload, budget_seconds):
        """Return the cached `Timing`, so that a shared stage (NIFA's uncertainty) is timed once."""
        timer = SweepTimer(runner, workload, self.seed_count, self.capacity)
        key = timer.plan_packs({})[0][0].key
        if key not in self.timings:
            self.timings[key] = timer.measure(budget_seconds)
        return self.timings[key]


class BaselineComparison:
    """Compares this checkout with the one in `baseline_directory`, in subprocesses."""

    columns = (
        "baseline, s per run",
        "this checkout, s per run",
        "new / old",
        "baseline, peak GiB",
        "this checkout, peak GiB",
        "steps measured, baseline",
        "steps measured, this checkout",
    )
    caption = (
        "Process time on one thread, set-up and scoring included, in a fresh process for each "
        "cell. Where `steps measured` is under 100%, it is scaled from shorter runs of the first "
        "pack. Early stopping applies only with `--minutes inf`."
    )

    def __init__(self, baseline_directory, seed_count, temporary_directory):
        self.checkouts = baseline_directory.resolve(), Path(__file__).resolve().parents[1]
        self.seed_count, self.temporary_directory = seed_count, temporary_directory

    def measure_row(self, runner, values, budget_seconds):
        dataset_path = self.temporary_directory / f"{runner.data.key}.npz"
        if not dataset_path.exists():
            np.savez(dataset_path, **runner.dataset.to_arrays())
        workloads = list_workloads(runner, values)
        request = {
            "dataset_path": str(dataset_path),
            "dataset_name": runner.name,
            "workloads": list(map(asdict, workloads)),
            "seed_count": self.seed_count,
            "budget": budget_seconds / len(workloads) / len(self.checkouts),
        }
        results = [time_checkout(checkout, request) for checkout in self.checkouts]
        baseline_timings, current_timings = (
            [Timing(**fields) for fields in result["timings"]] for result in results
        )
        return (
            *(
                format_number(sum_seconds(timings))
                for timings in (baseline_timings, current_timings)
            ),
            format_number(sum_seconds(current_timings) / sum_seconds(baseline_timings)),
            *(f"{result['peak_memory'] / 2**30:.2f}" for result in results),
            *map(format_measured_fraction, (baseline_timings, current_timings)),
        )


def time_checkout(directory, request):
    """Send `request` to `benchmarks.sweep_timing` of the checkout in `directory`."""
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.sweep_timing"],
        input=json.dumps(request),
        stdout=subprocess.PIPE,
        text=True,
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(directory), "OMP_NUM_THREADS": "1"},
    )
    if process.returncode:
        raise RuntimeError(f"the timing in {directory} exited with status {process.returncode}")
    return json.loads(process.stdout.splitlines()[-1])
