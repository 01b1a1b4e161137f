"""Context managers that run real servers and Ray nodes on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import yaml
from pyarrow.fs import S3FileSystem

from tests.conftest import find_free_port, start_process, wait_until

START_TIMEOUT_SECONDS = 300


def install_tools(tools_directory):
    """Install SeaweedFS, PostgreSQL and its Python driver, unless they are present."""
    if not (tools_directory / "bin/weed").exists():
        packages = ["--channel=conda-forge", "seaweedfs", "postgresql"]
        subprocess.run(["micromamba", "create", "-y", "-p", tools_directory, *packages], check=True)
    if not (tools_directory / "python/psycopg2").exists():
        pip = [sys.executable, "-m", "pip", "install", "--target", tools_directory / "python"]
        subprocess.run([*pip, "psycopg2-binary"], check=True)


@contextmanager
def start_logged_process(log_path, command, **options):
    with (
        log_path.open("w") as file,
        start_process(command, stdout=file, stderr=file, **options) as process,
    ):
        yield process


def is_call_successful(function, *arguments):
    """Return whether `function(*arguments)` raises no `OSError`."""
    with suppress(OSError):
        function(*arguments)
        return True
    return False


def is_port_open(port):
    return is_call_successful(lambda: socket.create_connection(("127.0.0.1", port)).close())


@contextmanager
def start_seaweedfs(tools_directory, directory):
    """Yield the URI of a store in a new bucket, and export its credentials."""
    (directory / "weed").mkdir()
    ports = {
        f"{component}.port": find_free_port() for component in ("master", "volume", "filer", "s3")
    }
    ports |= {f"{name}.grpc": find_free_port() for name in ports}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    os.environ |= {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "integration",
        "AWS_SECRET_ACCESS_KEY": os.urandom(16).hex(),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [
        tools_directory / "bin/weed",
        "server",
        "-s3",
        f"-dir={directory}/weed",
        "-s3.port.iceberg=0",
    ]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32"]
    with start_logged_process(
        directory / "weed.log", [*command, *(f"-{k}={v}" for k, v in ports.items())]
    ):
        filesystem = S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True)
        wait_until(
            lambda: is_call_successful(filesystem.create_dir, "studies/store"),
            START_TIMEOUT_SECONDS,
        )
        yield "s3://studies/store"


@contextmanager
def start_postgresql(tools_directory, directory):
    """Yield the URI of a new database."""
    data_directory, port = directory / "postgres", find_free_port()
    data_directory.mkdir()
    options = {"cwd": data_directory}
    if os.geteuid() == 0:
        # PostgreSQL does not run as root.
        shutil.chown(data_directory, "nobody")
        options["user"] = "nobody"
    initdb = [
        tools_directory / "bin/initdb",
        "--username=mlflow",
        "--auth=trust",
        "--no-sync",
        data_directory,
    ]
    subprocess.run(initdb, check=True, capture_output=True, **options)
    command = [
        tools_directory / "bin/postgres",
        "-D",
        data_directory,
        "-h",
        "127.0.0.1",
        "-p",
        port,
        "-k",
        "",
    ]
    with start_logged_process(directory / "postgres.log", command, **options):
        wait_until(
            lambda: "ready to accept" in (directory / "postgres.log").read_text(),
            START_TIMEOUT_SECONDS,
        )
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"


@contextmanager
def start_mlflow_server(tools_directory, directory, database_uri, port):
    """Yield the server's process. `tools_directory` contains the driver of `database_uri`."""
    command = [
        "mlflow",
        "server",
        "--backend-store-uri",
        database_uri,
        "--port",
        port,
        "--workers=1",
    ]
    variables = {
        "PYTHONPATH": str(tools_directory / "python"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with start_logged_process(
        directory / "mlflow.log", command, cwd=directory, env=os.environ | variables
    ) as server:
        health_url = f"http://127.0.0.1:{port}/health"
        wait_until(
            lambda: is_call_successful(urllib.request.urlopen, health_url), START_TIMEOUT_SECONDS
        )
        yield server
    wait_until(lambda: not is_port_open(port))


@contextmanager
def start_ray_node(log_path, *options, command_prefix=(), **environment):
    ports = [f"--dashboard-agent-listen-port={find_free_port()}"]
    ports += ["--min-worker-port=0", "--max-worker-port=0"]
    command = [*command_prefix, "ray", "start", "--block", "--num-gpus=0", *ports, *options]
    with start_logged_process(
        log_path, command, env=os.environ | {"PYTHONUNBUFFERED": "1", **environment}
    ) as process:

        def has_started():
            assert process.poll() is None, log_path.read_text()
            return "Ray runtime started" in log_path.read_text()

        wait_until(has_started, START_TIMEOUT_SECONDS)
        yield process


def start_worker_node(directory, node_number, command_prefix=()):
    """Add a node with one CPU and the address 127.0.0.`node_number` to RAY_ADDRESS's cluster."""
    return start_ray_node(
        directory / f"node-{node_number}.log",
        f"--address={os.environ['RAY_ADDRESS']}",
        f"--node-ip-address=127.0.0.{node_number}",
        "--num-cpus=1",
        command_prefix=command_prefix,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
    )


def build_bind_mount_prefix(source, mount_point):
    """Return a command prefix that mounts `source` at `mount_point` in a private namespace."""
    (source / "tmp").mkdir(parents=True)
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", source, mount_point]


@contextmanager
def start_autoscaling_head(directory, node_types):
    """Start a head with Ray's autoscaler and the provider whose nodes are local processes."""
    from ray.autoscaler._private.fake_multi_node import node_provider

    head_id = node_provider.FAKE_HEAD_NODE_ID
    flags = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
    commands = ["initialization", "setup", "head_setup", "worker_setup"]
    commands += ["head_start_ray", "worker_start_ray"]
    all_node_types = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, **node_types}
    config = {
        # This provider has no defaults.
        **{f"{kind}_commands": [] for kind in commands},
        "file_mounts": {},
        "cluster_synced_files": [],
        "auth": {},
        "upscaling_speed": 1,
        "cluster_name": "integration",
        "max_workers": 4,
        "idle_timeout_minutes": 0.3,
        "provider": {
            "type": "external",
            "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
            "head_node_id": head_id,
            **dict.fromkeys([*flags, "launch_multiple"], True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"node_config": {}, **node_type} for name, node_type in all_node_types.items()
        },
    }
    # `ray up` writes this file to the home directory.
    path = directory / "ray_bootstrap_config.yaml"
    path.write_text(yaml.safe_dump(config))
    with start_ray_node(
        directory / "head.log",
        *("--head", "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={path}"),
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_CLOUD_INSTANCE_ID=head_id,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=head_id,
    ) as head:
        yield head
