"""Scenarios: nodes without a shared disk, an autoscaler, and a node that runs out of memory."""

import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

import ray_fair
from ray_fair.core.paths import Paths
from ray_fair.engine.executor import Executor
from ray_fair.engine.status import DONE, read_sweep_status
from ray_fair.spaces.space import create_single_run_space, load_space
from ray_fair.storage.store import Store
from tests.cluster_integration import services
from tests.cluster_integration.sweeps import (
    BUSY_WORKER_TITLES,
    FINE_TUNING_SETTINGS,
    NIFA_SETTINGS,
    NODE_SETTINGS,
    TEXT_SETTINGS,
    SweepProcess,
    get_descendant_titles,
)
from tests.conftest import find_free_port, start_ray_head, wait_until
from tests.engine.stubs import count_attempts, create_stub_run, create_stub_stage


def compute_max_local_difference(name, values, seed, directory):
    """Return the largest metric difference between a recorded run and a local rerun."""
    local_metrics = ray_fair.run(values, seed, store=directory / "local")
    runs = ray_fair.load_results(name).query("seed == @seed")
    row = runs[runs["encoder"] == values["encoder"]] if "encoder" in values else runs
    return max(
        abs(row[metric].item() - value)
        for metric, value in local_metrics.items()
        if metric.startswith(("val_", "test_"))
    )


def create_language_models(disk):
    """Return the path of a model directory, and a Hub name that is cached only on `disk`."""
    from tests.link.factories import save_small_model

    cache, commit = disk / "hub/models--factories--small", "0123456789" * 4
    shutil.copytree(save_small_model("bert", disk / "model"), cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    return str(disk / "model"), "factories/small"


def run_bucket_scenario(stack, directory, tools_directory):
    services.install_tools(tools_directory := Path(tools_directory).resolve())
    # Every node has its own disk at this path, as separate machines would.
    (disk := directory / "disk").joinpath("tmp").mkdir(parents=True)
    ray_port, mlflow_port = find_free_port(), find_free_port()
    os.environ |= {
        "RAY_FAIR_HOME": str(disk / "home"),
        "RAY_FAIR_STORE": stack.enter_context(services.start_seaweedfs(tools_directory, directory)),
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{mlflow_port}",
        "TMPDIR": str(disk / "tmp"),
        "HF_HUB_CACHE": str(disk / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    database = stack.enter_context(services.start_postgresql(tools_directory, directory))
    server = stack.enter_context(ExitStack())
    server.enter_context(
        services.start_mlflow_server(tools_directory, directory, database, mlflow_port)
    )
    options = ["--head", f"--port={ray_port}", "--include-dashboard=false", "--num-cpus=1"]
    nodes = {"head": stack.enter_context(services.start_ray_node(directory / "head.log", *options))}
    os.environ["RAY_ADDRESS"] = f"127.0.0.1:{ray_port}"
    for node_number, name in enumerate(("one", "two"), 2):
        node = services.start_worker_node(
            directory, node_number, services.build_bind_mount_prefix(directory / name, disk)
        )
        nodes[name] = stack.enter_context(node)
    busy_nodes = set()

    def record_busy_nodes():
        for name, node in nodes.items():
            if any(
                title.startswith(BUSY_WORKER_TITLES)
                for title in get_descendant_titles(node).values()
            ):
                busy_nodes.add(name)

    def start_sweep(name, space, *options):
        return SweepProcess(stack, directory, name, space, *options)

    attack_settings = NODE_SETTINGS | NIFA_SETTINGS
    rejected_sweep = start_sweep("nodes", attack_settings, f"--store={disk}/store")
    error_output = rejected_sweep.wait_for_exit(expected_status=2)
    assert "2 of 2 worker nodes failed" in error_output, error_output
    print(f"A directory on the head is rejected: {error_output.splitlines()[-1]}")

    for sweep in [
        start_sweep("nodes", attack_settings, f"--seeds={seeds}") for seeds in ("1-3", "2-4")
    ]:
        sweep.wait_for_exit(on_poll=record_busy_nodes)
    assert ray_fair.load_results("nodes", replaced=True)["seed"].tolist() == [1, 2, 3, 4]
    assert compute_max_local_difference("nodes", attack_settings, 2, directory) == 0
    print("Two concurrent sweeps recorded seeds 1 to 4 once each; seed 2 equals a local run.")

    model_directory, hub_name = create_language_models(disk)
    fine_tuning_settings = TEXT_SETTINGS | FINE_TUNING_SETTINGS | {"encoder.lm": model_directory}
    frozen_encoder_settings = TEXT_SETTINGS | {
        "encoder": "vanilla",
        "encoder.lm": hub_name,
        "decoder": "gcn",
    }
    frozen_encoder_settings |= {"decoder.epochs": 5}
    text_sweep = start_sweep(
        "texts", [fine_tuning_settings, frozen_encoder_settings], "--set=resources.workers=2"
    )

    def get_sweep_status():
        record_busy_nodes()
        return read_sweep_status(Paths.resolve(), load_space(str(text_sweep.space_path)))

    text_sweep.wait_until(lambda: get_sweep_status().running_stages)
    server.close()
    text_sweep.wait_until(lambda: len(get_sweep_status().runs[DONE]) == 2)
    server.enter_context(
        services.start_mlflow_server(tools_directory, directory, database, mlflow_port)
    )
    assert "MLflow is not responding" in text_sweep.wait_for_exit()
    assert ray_fair.load_results("texts", replaced=True)["status"].tolist() == ["finished"] * 2
    differences = [
        compute_max_local_difference("texts", values, 1, directory)
        for values in (fine_tuning_settings, frozen_encoder_settings)
    ]
    assert max(differences) < 1e-3, differences
    print(f"Both LM runs were recorded after an MLflow outage, and differ by {differences}.")

    assert busy_nodes == {"one", "two"}, busy_nodes
    for name in busy_nodes:
        assert list((directory / name).glob("home/copies/*/models/*/model.safetensors"))
    print("Both workers trained and fetched a model; the head did not train.")


def run_autoscaler_scenario(stack, directory):
    os.environ["HOME"] = str(directory)
    del os.environ["RAY_FAIR_NODE_TYPES"]
    node_types = {
        "cpu": {"resources": {"CPU": 1}, "max_workers": 2},
        "gpu": {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 1},
    }
    head = stack.enter_context(services.start_autoscaling_head(directory, node_types))
    os.environ["RAY_ADDRESS"] = "127.0.0.1:6379"
    worker_counts = []

    def count_workers():
        titles = get_descendant_titles(head).values()
        worker_counts.append(sum("raylet/raylet " in title for title in titles) - 1)
        return worker_counts[-1]

    count_workers()
    SweepProcess(stack, directory, "nodes", NODE_SETTINGS, "--seeds=1-4").wait_for_exit(
        on_poll=count_workers
    )
    assert worker_counts[0] == 0 < max(worker_counts), worker_counts
    wait_until(lambda: time.sleep(1) or count_workers() == 0)
    print(f"Workers went from 0 to {max(worker_counts)} and back to 0.")

    # The node declares a GPU that it does not have, so the GPU check fails on it.
    gpu_sweep = SweepProcess(
        stack, directory, "nodes", NODE_SETTINGS, "--seeds=5", "--set=device=cuda"
    )
    assert "asks for a GPU, but torch" in gpu_sweep.wait_for_exit(expected_status=2)
    print("device=cuda added a GPU node, and the GPU check ran on it.")


def run_memory_scenario(stack, directory):
    """Set Ray's memory monitor to kill workers at 3 GiB above the current usage."""
    memory = psutil.virtual_memory()
    threshold = 1 - (memory.available - 3 * 2**30) / memory.total
    os.environ |= {"RAY_memory_usage_threshold": str(threshold), "RAY_min_memory_free_bytes": "-1"}
    head = start_ray_head("--num-cpus=1", "--num-gpus=0", "--include-dashboard=false")
    os.environ["RAY_ADDRESS"] = stack.enter_context(head)
    runs = [
        create_stub_run("large", directory, "exhaust_memory when packed"),
        create_stub_run("small", directory),
    ]
    runs.append(
        create_stub_run(
            "blocked", directory, stage=create_stub_stage("huge", directory, "exhaust_memory")
        )
    )
    paths = Paths.resolve()
    with Executor(paths, create_single_run_space(NODE_SETTINGS, 1), Store(paths.store)) as executor:
        results = executor.execute(runs)
        large_result, small_result, blocked_result = (results[run.training.key] for run in runs)
    assert large_result.error is small_result.error is None, (
        large_result.error,
        small_result.error,
    )
    assert large_result.pack != small_result.pack
    assert count_attempts(directory, "large") == 5
    assert "low on memory" in blocked_result.error, blocked_result.error
    print("A pack that ran out of memory was split and finished; such a stage failed in isolation.")
