"""The driver's memory and the overhead per run, as a sweep of tiny runs grows.

Each run count is one `ray-fair sweep` on a private Ray cluster, from an empty store and SQLite
database: ten seeds of a one-epoch GCN on 60 generated nodes, with one run per pack. Such a run is
nearly all overhead, so its cost is the CPU time of all processes, start-up included. Linux only.
"""

import argparse
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

import ray_fair

SEED_COUNT = 10
RUN_VALUES = {
    "dataset": "synthetic_social",
    "dataset.nodes": 60,
    "dataset.features": 4,
    "model": "gcn",
    "model.epochs": 1,
    "model.hidden": 4,
    "resources.pack": 1,
}


def monitor_command(command):
    """Run `command`. Return its memory samples, its CPU seconds and those of its process tree."""
    driver, memory_samples, cpu_seconds = psutil.Popen(command, stdout=subprocess.DEVNULL), [], {}
    while driver.poll() is None:
        with suppress(psutil.Error):
            memory_samples.append(driver.memory_info().rss)
            for process in [driver, *driver.children(recursive=True)]:
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(1)
    assert driver.returncode == 0
    return memory_samples, cpu_seconds[driver.pid], sum(cpu_seconds.values())


def measure_sweep(run_count, home):
    learning_rates = [(index + 1) / 1e5 for index in range(run_count // SEED_COUNT)]
    path = home / "tiny.yaml"
    path.write_text(
        yaml.safe_dump(
            {"seeds": f"1-{SEED_COUNT}", "space": RUN_VALUES | {"model.lr": learning_rates}}
        )
    )
    start_time = time.perf_counter()
    memory_samples, driver_seconds, total_seconds = monitor_command(
        ["ray-fair", "sweep", path, "--home", home]
    )
    wall_seconds = time.perf_counter() - start_time
    table = ray_fair.load_results("tiny", home=home, replaced=True)
    assert table["status"].tolist() == ["finished"] * run_count
    samples = [memory_samples[len(memory_samples) * quarter // 4] for quarter in (1, 2, 3)]
    quarterly_memory = ", ".join(f"{sample / 2**20:.0f}" for sample in samples)
    print(
        f"{run_count:,} runs in {wall_seconds:.0f} s. CPU per run: "
        f"{total_seconds / run_count * 1e3:.0f} ms, of which "
        f"{driver_seconds / run_count * 1e3:.0f} in the driver. Driver memory after each quarter "
        f"of the time: {quarterly_memory} MiB; peak: {max(memory_samples) / 2**20:.0f} MiB.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_counts", type=int, nargs="*", metavar="runs", default=[1000, 10_000])
    print(__doc__)
    for run_count in parser.parse_args().run_counts:
        with TemporaryDirectory() as home:
            measure_sweep(run_count, Path(home))


if __name__ == "__main__":
    main()
