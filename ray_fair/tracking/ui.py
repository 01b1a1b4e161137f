"""Serve the MLflow UI on the loopback interface."""

import os
import socket
import sys
from typing import NoReturn

from ray_fair.core.errors import InputError
from ray_fair.core.paths import Paths
from ray_fair.tracking.client import Tracker

_HOST = "127.0.0.1"


def serve_ui(paths: Paths, port: int) -> NoReturn:
    """Replace this process by an MLflow server on `port`."""
    if paths.tracking_uri.startswith("http"):
        raise InputError(f"The tracking server has its own UI: open {paths.redacted_tracking_uri}")
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Set another --port.") from None
    Tracker(paths)  # Creates the database under its lock.
    print(f"The MLflow UI is starting at http://{_HOST}:{port} (Ctrl-C stops it)", flush=True)
    environment = {
        "MLFLOW_BACKEND_STORE_URI": paths.tracking_uri,
        "MLFLOW_ARTIFACTS_DESTINATION": str(paths.home / "artifacts"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    arguments = ["server", f"--host={_HOST}", f"--port={port}", "--workers=1"]
    log_option = "--uvicorn-opts=--log-level warning"
    os.execve(
        sys.executable,
        [sys.executable, "-m", "mlflow", *arguments, log_option],
        os.environ | environment,
    )
