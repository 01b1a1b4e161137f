"""The end-to-end time of `ray-fair report` on 20,000 runs in an MLflow SQLite database.

The runs have synthetic metrics. They cover both papers' spaces at full size, which share some runs,
and a user's grid. Each run has about 70 metrics, 35 parameters, 20 tags and two 10-point curves.
MLflow's client is timed on 500 runs, and extrapolated.
"""

import json
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

from ray_fair.core.paths import Paths
from ray_fair.report.contents import PAPERS
from ray_fair.tracking import records as tag
from ray_fair.tracking.client import Tracker
from tests.report import factories

RUN_COUNT = 20_000
CLIENT_SAMPLE_SIZE = 500
METRICS = [name for name in factories.METRICS if not name.startswith(("anpo_", "kept_"))]
METRICS += [f"extra_{index}" for index in range(68 - len(METRICS))]


def insert_run(database, experiment_id, run):
    """Insert `run` directly into MLflow's tables, which is much faster than its client."""
    run_id, values = uuid.uuid4().hex, json.loads(run["settings"])
    database.execute(
        "INSERT INTO runs (run_uuid, status, start_time, lifecycle_stage, experiment_id, user_id,"
        " artifact_uri) VALUES (?, 'FINISHED', 0, 'active', ?, '', '')",
        (run_id, experiment_id),
    )
    tags = {
        tag.KIND: "run",
        tag.KEY: run["run_id"],
        tag.VALUES: run["settings"],
        tag.CONFIGURATION: run["configuration"],
        tag.SLOT: run["configuration"],
        tag.SPLIT: str(run["seed"]),
        tag.COLLAPSED: "false",
        tag.CO2E: json.dumps({run["run_id"]: 0.1}),
        **{f"ray_fair.extra.{index}": run_id for index in range(13)},
    }
    params = {**values, "seed": run["seed"], "profile": "", "device": "cpu"}
    params |= {f"extra.{index}": index for index in range(35 - len(params))}
    for table, pairs in (("tags", tags), ("params", params)):
        rows = [(name, str(value), run_id) for name, value in pairs.items()]
        database.executemany(f"INSERT INTO {table} (key, value, run_uuid) VALUES (?, ?, ?)", rows)
    latest_rows = [(name, run.get(name, 0.5), 0, run_id) for name in (*METRICS, *tag.COSTS)]
    curve_rows = [
        (tag.CURVE + name, 0.5, step, run_id) for step in range(10) for name in ("a", "b")
    ]
    for table, rows in (("latest_metrics", latest_rows + curve_rows[-2:]), ("metrics", curve_rows)):
        columns = "key, value, step, run_uuid, timestamp, is_nan"
        database.executemany(f"INSERT INTO {table} ({columns}) VALUES (?, ?, ?, ?, 0, 0)", rows)


def insert_experiments(tracker, database_path, spaces):
    """Create an experiment for each name in `spaces`, insert its runs, and return the IDs."""
    experiment_ids = {name: tracker.get_experiment_id(name, create=True) for name in spaces}
    with closing(sqlite3.connect(database_path)) as database, database:
        database.execute("PRAGMA cache_size = -1000000")
        for name, runs in spaces.items():
            for run in runs:
                insert_run(database, experiment_ids[name], run)
    return experiment_ids


def populate_database(paths):
    """Insert `RUN_COUNT` runs. Return the tracker and the ID of the `sample` experiment."""
    spaces = {
        name: factories.make_sweep_rows(name) for paper in PAPERS.values() for name in paper.spaces
    }
    learning_rates = [round(1e-4 * 1.2**step, 6) for step in range(25)]
    user_runs = factories.make_sweep_rows(
        "fairvgnn_grid", dataset="german", **{"model.lr": learning_rates}
    )
    user_runs += factories.make_sweep_rows(
        "fairvgnn_grid", dataset="bail", **{"model.lr": learning_rates}
    )
    spaces["sample"] = user_runs[:CLIENT_SAMPLE_SIZE]
    remaining_count = RUN_COUNT - sum(map(len, spaces.values()))
    spaces["user_grid"] = user_runs[CLIENT_SAMPLE_SIZE:][:remaining_count]
    assert sum(map(len, spaces.values())) == RUN_COUNT
    tracker = Tracker(paths)
    return tracker, insert_experiments(tracker, paths.home / "mlflow.db", spaces)["sample"]


def measure_cpu_seconds(function):
    start_seconds = time.process_time()
    function()
    return time.process_time() - start_seconds


def main(home):
    tracking_uri = f"sqlite:///{home}/mlflow.db"
    tracker, sample_experiment_id = populate_database(
        Paths.resolve(home, tracking_uri=tracking_uri)
    )
    sample_seconds = measure_cpu_seconds(
        lambda: list(tracker.iterate_records(sample_experiment_id))
    )
    client_seconds = sample_seconds * RUN_COUNT / CLIENT_SAMPLE_SIZE
    direct_seconds = measure_cpu_seconds(
        lambda: [
            tracker.read_ended_records(experiment_id)
            for experiment_id in tracker.get_experiment_ids().values()
        ]
    )
    print(f"Reading only: MLflow's client {client_seconds:.0f} s, ray_fair {direct_seconds:.1f} s")
    command = [Path(sys.executable).with_name("ray-fair"), "report", "--home", home]
    command += ["--tracking-uri", tracking_uri, "--out", f"{home}/report"]
    subprocess.run(command, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"The whole command: {usage.ru_utime + usage.ru_stime:.1f} s of CPU time, "
        f"{usage.ru_maxrss / 2**20:.1f} GiB"
    )


if __name__ == "__main__":
    print(__doc__)
    with tempfile.TemporaryDirectory() as home_directory:
        main(home_directory)
