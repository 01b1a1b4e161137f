"""The `export` command."""

from argparse import Namespace

from ray_fair.cli.parser import resolve_paths
from ray_fair.core.paths import get_absolute_path


def run_export(arguments: Namespace) -> None:
    """Export a recorded run, and print the paths of the written files."""
    from ray_fair.engine.export import export_run

    output_directory = get_absolute_path(arguments.out)
    export_run(resolve_paths(arguments), arguments.run_id, output_directory, arguments.device)
    print("\n".join(str(path) for path in sorted(output_directory.iterdir())))
