"""The `run` command."""

import json
from argparse import Namespace

import ray_fair
from ray_fair.cli.parser import parse_overrides


def run_configuration(arguments: Namespace) -> None:
    """Train one configuration in this process, and print its metrics as JSON."""
    metrics = ray_fair.run(
        parse_overrides(arguments),
        arguments.seed,
        retrain=arguments.retrain,
        home=arguments.home,
        store=arguments.store,
        data=arguments.data,
        tracking_uri=arguments.tracking_uri,
    )
    print(json.dumps(metrics, indent=2))
