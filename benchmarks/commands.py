"""The CPU seconds of each command and Python call in a new process, on small and large inputs.

Each command uses one thread. One that takes under 10 s runs twice, and the minimum is printed.
The large database is that of `benchmarks.report`. For sweeps, see `benchmarks.many_runs`.
"""

import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import ray_fair
from benchmarks.report import populate_database
from ray_fair.core.paths import Paths

TEXT_RUN_VALUES = {"dataset": "synthetic_text", "encoder": "vanilla", "encoder.lm": "tiny"}
SMALL_SWEEP = "fairvgnn_grid --set dataset=nba"
LARGE_SWEEP = f"{SMALL_SWEEP} --seeds 1-2000"
MISSPELLED_SPACE = "fairvgnn_gird"
RUN_SCRIPT = "import ray_fair; ray_fair.run({{'dataset': '{}', 'model': 'gcn'}}, retrain=True)"
RESULTS_SCRIPT = "import ray_fair; ray_fair.load_results('{}', home='{}')"
LOAD_SCRIPT = "from ray_fair.data.sources import load_dataset; load_dataset('{}')"


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_command(command, directory):
    """Return the CPU seconds of `command`: Python source, or the arguments of `ray-fair`."""
    environment = os.environ | {"RAY_FAIR_HOME": f"{directory}/small", "OMP_NUM_THREADS": "1"}
    expected_status = 2 if MISSPELLED_SPACE in command else 0
    attempt_seconds = []
    while len(attempt_seconds) < 2 and sum(attempt_seconds) < 10:
        if "import " in command:
            argv = [sys.executable, "-c", command]
        else:
            argv = ["ray-fair", *shlex.split(command.format(attempt=len(attempt_seconds)))]
        start_seconds = get_child_cpu_seconds()
        process = subprocess.run(
            argv, cwd=directory, env=environment, capture_output=True, text=True
        )
        assert process.returncode == expected_status, process.stderr
        attempt_seconds.append(get_child_cpu_seconds() - start_seconds)
    return min(attempt_seconds)


def main(directory):
    populate_database(Paths.resolve(directory / "large"))
    ray_fair.run(
        {**TEXT_RUN_VALUES, "decoder": "gcn", "decoder.epochs": 1}, home=directory / "small"
    )
    run_id = ray_fair.load_results("single_runs", home=directory / "small")["run_id"].item()
    for command in [
        "--help",
        "list",
        "list keys",
        f"sweep {MISSPELLED_SPACE}",
        f"results {MISSPELLED_SPACE}",
        *(f"data {name}" for name in ("nba", "bail", "citeseer")),
        *(f"run --set dataset={name} --set model=gcn --retrain" for name in ("nba", "bail")),
        *(f"sweep {space} --dry-run" for space in (SMALL_SWEEP, LARGE_SWEEP)),
        *(f"status {space}" for space in (SMALL_SWEEP, LARGE_SWEEP)),
        "reproduce nifa --dry-run",
        "results single_runs",
        "results fairvgnn_grid --home large",
        "results user_grid --home large",
        "results user_grid --home large --format csv",
        "report single_runs",
        "report --home large",
        "cache",
        f"export {run_id} --out export_{{attempt}}",
        *(RUN_SCRIPT.format(name) for name in ("nba", "bail")),
        *(
            RESULTS_SCRIPT.format(*arguments)
            for arguments in (("single_runs", "small"), ("user_grid", "large"))
        ),
        *(LOAD_SCRIPT.format(name) for name in ("nba", "bail")),
    ]:
        print(f"| {command} | {measure_command(command, directory):.1f} s |", flush=True)
    run_count = len(ray_fair.load_results("user_grid", home=directory / "large"))
    print(f"`user_grid` has {run_count:,} runs.")


if __name__ == "__main__":
    print(__doc__)
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
