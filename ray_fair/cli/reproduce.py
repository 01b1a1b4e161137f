"""The `reproduce` command."""

import logging
from argparse import Namespace

from ray_fair.cli import EXIT_FAILURE
from ray_fair.cli.parser import parse_overrides, resolve_paths
from ray_fair.core.paths import get_absolute_path
from ray_fair.report.contents import PAPERS, Report
from ray_fair.report.writer import check_output_directory, write_report

log = logging.getLogger("ray_fair")


def reproduce_paper(arguments: Namespace) -> int:
    """Sweep each of the paper's spaces, write the report, and return the exit status."""
    from ray_fair.cli.sweep import format_sweep_estimate
    from ray_fair.engine import sweep as sweeps
    from ray_fair.spaces.space import load_space

    options = {"seeds": arguments.seeds} if arguments.seeds else {}
    spaces = [
        load_space(name, arguments.profile, parse_overrides(arguments), options)
        for name in PAPERS[arguments.paper].spaces
    ]
    output_directory, paths = get_absolute_path(arguments.out), resolve_paths(arguments)
    check_output_directory(output_directory)
    # Every space is planned before any runs, so that bad input starts nothing.
    estimates = [sweeps.estimate_sweep(paths, space) for space in spaces]
    if arguments.dry_run:
        print("\n\n".join(map(format_sweep_estimate, spaces, estimates, strict=True)))
        return 0
    failed_count = 0
    for space_number, space in enumerate(spaces, 1):
        log.info(f"Sweeping {space.name}, {space_number} of {len(spaces)}.")
        failed_count += int((sweeps.run_sweep(paths, space)["status"] != "finished").sum())
    if failed_count:
        log.error(
            f"{failed_count} runs failed. The report counts them, and this command retries them."
        )
    report = Report.load(home=paths.home, tracking_uri=paths.tracking_uri)
    print(write_report(report, output_directory))
    return EXIT_FAILURE if failed_count else 0
