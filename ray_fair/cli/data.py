"""The `data` command."""

from argparse import Namespace

from ray_fair.cli.parser import parse_overrides, resolve_paths


def print_dataset_summary(arguments: Namespace) -> None:
    """Download and read a dataset, and print its statistics, including any label leaks."""
    from ray_fair.data.summary import summarize_dataset
    from ray_fair.spaces.space import parse_dataset_choice
    from ray_fair.storage.dataset_cache import locate_source

    choice = parse_dataset_choice({**parse_overrides(arguments), "dataset": arguments.dataset})
    source = locate_source(resolve_paths(arguments), choice)
    source.download_missing_files()
    for heading, value in summarize_dataset(source.read_unchecked()).items():
        print(f"{heading}: {value}")
