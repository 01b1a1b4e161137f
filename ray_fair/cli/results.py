"""The `results` command."""

import sys
from argparse import Namespace

import ray_fair


def print_results(arguments: Namespace) -> None:
    """Print the recorded runs of a space as a table, JSON or CSV."""
    runs = ray_fair.load_results(
        arguments.space,
        replaced=arguments.replaced,
        home=arguments.home,
        tracking_uri=arguments.tracking_uri,
    )
    if arguments.format == "table":
        from ray_fair.report.render.terminal import format_summary

        print(format_summary(runs))
    elif arguments.format == "json":
        print(runs.to_json(orient="records", double_precision=15, indent=1))
    else:
        from ray_fair.report.spreadsheet import escape_csv_formulas

        escape_csv_formulas(runs).to_csv(sys.stdout, index=False, lineterminator="\n")
