"""The files in clusters/, without a cloud or Slurm."""

import inspect
import json
import os
import subprocess

import pytest
import yaml

from ray_fair.engine.ray.autoscaler import read_scalable_nodes
from tests.conftest import ROOT

LAUNCHER_FILES = ["aws.yaml", "gcp.yaml"]
SLURM_STUBS = {
    "scontrol": "printf 'node1\\nnode2\\n'",
    "srun": 'exec "$@"',
    "python": 'printf "%s\\n" "$RAY_ADDRESS" "$@"; exit "$SWEEP_STATUS"',
    # Like `ray symmetric-run`, this stub exits with 0 if Ray does not start.
    "ray": """
        echo "$RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT"
        [ "$SWEEP_STATUS" = none ] && exit 0
        while [ "$1" != -- ]; do shift; done
        shift
        exec "$@"
    """,
}


def read_cluster_file(name):
    return yaml.safe_load((ROOT / "clusters" / name).read_text())


@pytest.mark.parametrize("name", LAUNCHER_FILES)
def test_launcher_file_is_valid_and_lists_workers(name, tmp_path, monkeypatch):
    from ray.autoscaler._private import commands
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read_cluster_file(name))
    validate_config(config)
    assert "0.0.0.0" not in json.dumps(config)
    assert "ray-wheels" not in json.dumps(config)
    assert '"~/ray_bootstrap_config.yaml"' in inspect.getsource(commands)
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_FAIR_NODE_TYPES")
    assert read_scalable_nodes() == [{"CPU": 8, "GPU": 1}] * 8


@pytest.mark.parametrize("name", LAUNCHER_FILES)
def test_only_worker_containers_request_gpus(name):
    docker = read_cluster_file(name)["docker"]
    assert {"--gpus all", "--env NVIDIA_VISIBLE_DEVICES=all"} <= set(docker["worker_run_options"])
    # Docker cannot start a container with --gpus on the head, which has none.
    assert "--gpus" not in " ".join(docker["run_options"])


def test_image_finds_gke_driver():
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "clusters/Dockerfile").read_text()


def test_ray_job_node_types_match_worker_group(monkeypatch):
    job = read_cluster_file("rayjob.yaml")["spec"]
    variables = yaml.safe_load(job["runtimeEnvYAML"])["env_vars"]
    monkeypatch.setenv("RAY_FAIR_NODE_TYPES", variables["RAY_FAIR_NODE_TYPES"])
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    worker = {"CPU": int(limits["cpu"]), "GPU": int(limits["nvidia.com/gpu"])}
    assert read_scalable_nodes() == [worker] * group["maxReplicas"]


@pytest.mark.parametrize(
    ("sweep_status", "expected_status"), [("0", 0), ("1", 1), ("2", 2), ("none", 1)]
)
def test_slurm_script_succeeds_only_if_sweep_does(sweep_status, expected_status, tmp_path):
    for name, script in SLURM_STUBS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").touch()
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "RAY_FAIR_STORE": "store",
        "MLFLOW_TRACKING_URI": "tracking",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SWEEP_STATUS": sweep_status,
    }
    arguments = ["my study.yaml", "--set=model.layers=[2, 4]"]
    command = ["bash", ROOT / "clusters/slurm.sh", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == expected_status
    timeout_seconds, *sweep_lines = result.stdout.splitlines()
    assert int(timeout_seconds) >= 300
    if sweep_status == "none":
        assert "Ray failed to start" in result.stderr
    else:
        assert sweep_lines == ["node1:6379", "-m", "ray_fair.sweep", *arguments]


def test_symmetric_run_reads_timeout_variable():
    from ray.scripts import symmetric_run

    assert '"RAY_SYMMETRIC_RUN_CLUSTER_WAIT_TIMEOUT"' in inspect.getsource(symmetric_run)
