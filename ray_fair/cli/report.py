"""The `report` command."""

import logging
from argparse import Namespace

from ray_fair.core.errors import InputError
from ray_fair.core.paths import get_absolute_path
from ray_fair.report.contents import Report
from ray_fair.report.writer import check_output_directory, write_report

log = logging.getLogger("ray_fair")


def generate_report(arguments: Namespace) -> None:
    """Write the report to `arguments.out`, and print the path of its index.html."""
    output_directory = get_absolute_path(arguments.out)
    check_output_directory(output_directory)
    if arguments.ui and not arguments.ui.startswith(("http://", "https://")):
        raise InputError(f"--ui {arguments.ui} must start with http:// or https://.")
    report = Report.load(
        *arguments.spaces,
        file=arguments.file,
        home=arguments.home,
        tracking_uri=arguments.tracking_uri,
        ui=arguments.ui,
    )
    if report.runs.empty:
        log.info("No runs are recorded, so the report has only the published values.")
    if arguments.save:
        report.save(arguments.save)
    print(write_report(report, output_directory))
