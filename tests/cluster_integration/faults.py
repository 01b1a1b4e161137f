"""Sweeps that each lose a worker, a node, their driver and the tracking server."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count

import psutil

from ray_fair.core.paths import Paths
from ray_fair.tracking import records as tag
from ray_fair.tracking.client import Tracker
from tests.cluster_integration import frequent_checkpoints, services
from tests.cluster_integration.sweeps import (
    BUSY_WORKER_TITLES,
    FINE_TUNING_SETTINGS,
    NIFA_SETTINGS,
    NODE_SETTINGS,
    TEXT_SETTINGS,
    SweepProcess,
    get_descendant_titles,
)
from tests.conftest import find_free_port

# These step counts make each pack save several checkpoints.
ATTACK_SETTINGS = (
    NODE_SETTINGS
    | NIFA_SETTINGS
    | {"attack.uncertainty_steps": 200, "attack.rounds": 8, "attack.steps": 25}
)
GCN_SETTINGS = {"model.epochs": 800, "model.min_epochs": 800, "model.dropout": 0.5}
FAIRVGNN_SETTINGS = {"model": "fairvgnn", "model.eps": [0.1, 1], "model.epochs": 130}
# Under `protocol: paper`, all seeds share one language model.
ENCODER_SETTINGS = {"encoder.lm": "tiny", "encoder.epochs": 4, "protocol": "paper"}
GRIDS = [
    ATTACK_SETTINGS | GCN_SETTINGS | {"attack": ["none", "nifa"], "model.hidden": [64, 128]},
    ATTACK_SETTINGS | FAIRVGNN_SETTINGS | {"model.g_epochs": [1, 2], "model.d_epochs": 2},
    TEXT_SETTINGS | FINE_TUNING_SETTINGS | ENCODER_SETTINGS,
]
WORKER_NODE_COUNT = 2


def kill_process_tree(process):
    """Send SIGKILL to `process` and its descendants, to simulate a preempted machine."""
    for member in [psutil.Process(process.pid), *get_descendant_titles(process)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


class LocalCluster:
    """A head without CPUs, worker nodes and an MLflow server. Killed processes are replaced."""

    def __init__(self, stack, directory):
        self._stack, self._directory, self._node_numbers = stack, directory, count(2)
        ray_port, self._mlflow_port = find_free_port(), find_free_port()
        self._server_stack = stack.enter_context(ExitStack())
        self._start_server()
        options = ["--head", f"--port={ray_port}", "--include-dashboard=false", "--num-cpus=0"]
        stack.enter_context(services.start_ray_node(directory / "head.log", *options))
        os.environ["RAY_ADDRESS"] = f"127.0.0.1:{ray_port}"
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{self._mlflow_port}"
        self._nodes = [self._start_node() for _ in range(WORKER_NODE_COUNT)]

    def find_busy_workers(self):
        """Return (node, worker process, title) for each worker that runs a stage or a trial."""
        return [
            (node, worker, title.split()[0])
            for node in self._nodes
            for worker, title in get_descendant_titles(node).items()
            if title.startswith(BUSY_WORKER_TITLES)
        ]

    def replace_node(self, node):
        kill_process_tree(node)
        self._nodes[self._nodes.index(node)] = self._start_node()

    def restart_server(self):
        kill_process_tree(self._server)
        self._server_stack.close()
        self._start_server()

    def _start_node(self):
        node = services.start_worker_node(self._directory, next(self._node_numbers))
        return self._stack.enter_context(node)

    def _start_server(self):
        directory = self._directory
        database = f"sqlite:///{directory}/mlflow.db"
        server = services.start_mlflow_server(directory, directory, database, self._mlflow_port)
        self._server = self._server_stack.enter_context(server)


class FaultInjector:
    """Runs one sweep on an empty store.

    Each `kill_*` method returns a description of the fault, or None if the sweep had ended.
    """

    def __init__(self, stack, directory, cluster, name):
        self._stack, self._directory, self._cluster, self._name = stack, directory, cluster, name
        self._store_path = directory / name / "store"
        self.sweep = self._start_sweep()

    def count_completed_steps(self):
        """Count the stages and packs in the store."""
        return sum(
            path.name.count(".") == 1
            for kind in ("stages", "packs")
            for path in self._store_path.glob(f"{kind}/*.json")
        )

    def count_resumed_packs(self):
        """Count the packs that loaded a checkpoint, by (name, number of seeds)."""
        path = self._store_path.with_name(frequent_checkpoints.RESUME_LOG_NAME)
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return Counter((entry["name"], entry["seed_count"]) for entry in entries)

    def wait_for_checkpoint(self, min_step, max_step):
        """Wait for `min_step` completed steps, and then for a checkpoint or `max_step` steps."""

        def is_ready():
            has_checkpoint = any(self._store_path.glob("stages/*.checkpoint.npz"))
            return has_checkpoint or self.count_completed_steps() >= max_step

        self.sweep.wait_until(lambda: self.count_completed_steps() >= min_step, 0.1)
        self.sweep.wait_until(is_ready, 0.05)

    def kill_worker(self, rng):
        if busy_worker := self._choose_busy_worker(rng):
            _, process, title = busy_worker
            with suppress(psutil.NoSuchProcess):
                process.kill()
                return title
        return None

    def kill_node(self, rng):
        if busy_worker := self._choose_busy_worker(rng):
            node, _, title = busy_worker
            self._cluster.replace_node(node)
            return f"the node of {title}"
        return None

    def kill_driver(self, rng):
        # `ray job stop` sends SIGTERM.
        signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        self.sweep.process.send_signal(signal_number)
        assert self.sweep.process.wait(timeout=120) != 0, "an unfinished sweep exited with 0"
        self.sweep = self._start_sweep()
        return signal_number.name

    def kill_tracking_server(self, rng):
        self._cluster.restart_server()
        return "SIGKILL"

    def _start_sweep(self):
        options = "--seeds=1-2", f"--store={self._store_path}"
        program = sys.executable, "-m", frequent_checkpoints.__name__
        return SweepProcess(
            self._stack, self._directory, self._name, GRIDS, *options, program=program
        )

    def _choose_busy_worker(self, rng):
        while self.sweep.process.poll() is None:
            if busy_workers := self._cluster.find_busy_workers():
                return rng.choice(busy_workers)
            time.sleep(0.2)
        return None


FAULTS = [
    FaultInjector.kill_worker,
    FaultInjector.kill_node,
    FaultInjector.kill_driver,
    FaultInjector.kill_tracking_server,
]


def read_records(name):
    """Return all records of the space, even unfinished or replaced ones, without times and ids."""
    tracker = Tracker(Paths.resolve())
    return sorted(
        (record.tags[tag.KEY], record.status, sorted(record.scores.items()), record.params)
        for record in tracker.iterate_records(tracker.get_experiment_id(name))
    )


def run_fault_campaign(stack, directory, fault_count="32", first_seed="1"):
    """Repeat a sweep with random faults, and compare its records with a fault-free sweep's."""
    cluster = LocalCluster(stack, directory)
    baseline = FaultInjector(stack, directory, cluster, "baseline")
    baseline.sweep.wait_for_exit()
    expected_records, step_count = read_records("baseline"), baseline.count_completed_steps()
    fault_counts, resumed_packs = Counter(), Counter()
    print(f"Baseline: {step_count} stages and packs, {len(expected_records)} records.", flush=True)
    for seed in count(int(first_seed)):
        if fault_counts.total() >= int(fault_count):
            break
        rng, name = random.Random(seed), f"seed_{seed}"
        injector = FaultInjector(stack, directory, cluster, name)
        # The first step loads the dataset, and after the last three too little work remains.
        fault_steps = sorted(rng.choices(range(2, step_count - 3), k=len(FAULTS)))
        for fault_step, fault in zip(fault_steps, rng.sample(FAULTS, len(FAULTS)), strict=True):
            injector.wait_for_checkpoint(fault_step, step_count - 1)
            time.sleep(rng.uniform(0, 0.5))
            step = injector.count_completed_steps()
            if step < step_count and (description := fault(injector, rng)):
                print(f"  {fault.__name__} at step {step}: {description}", flush=True)
                fault_counts[fault.__name__] += 1
        injector.sweep.wait_for_exit()
        actual_records = read_records(name)
        assert actual_records == expected_records, [
            record for record in actual_records if record not in expected_records
        ] or actual_records
        resumed_packs += injector.count_resumed_packs()
        print(f"Seed {seed} equals the baseline.", flush=True)
    print(f"{fault_counts.total()} faults: {dict(fault_counts)}")
    print(f"Packs resumed from a checkpoint, by name and number of seeds: {dict(resumed_packs)}")
    assert any(seed_count > 1 for _, seed_count in resumed_packs), "no multi-seed pack resumed"
