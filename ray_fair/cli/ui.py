"""The `ui` command."""

from argparse import Namespace

from ray_fair.cli.parser import resolve_paths


def start_ui(arguments: Namespace) -> None:
    """Replace this process by the MLflow UI server."""
    from ray_fair.tracking.ui import serve_ui

    serve_ui(resolve_paths(arguments), arguments.port)
