"""The command-line options that the timing benchmarks share."""

import argparse


def create_parser(description):
    """Return an argument parser that has the `--device` option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser
