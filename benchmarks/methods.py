"""Every model, attack and decoder compared with plain PyG or another checkout.

Times are per run, in a sweep of several seeds at the default settings, in float32. The sweep is
planned and packed as the engine does it, and computed in this process without Ray.
"""

import argparse
import gc
import math
import platform
import sys
import tempfile
import time
import traceback
from functools import cache
from pathlib import Path

import torch
import torch_geometric

from benchmarks.cases import ATTACK_CASES, CASES, DECODER_CASES
from benchmarks.comparisons import BaselineComparison, PlainComparison
from benchmarks.graphs import load_graph
from benchmarks.sweep_timing import create_runner

TIMING_SCRIPT = "benchmarks/sweep_timing.py"
DEFAULT_MINUTES = {"cuda": 7.5, "cpu": 10}
# The fraction of a row's time for ray_fair's longest run. Shorter runs and plain PyG use the rest.
BUDGET_FRACTION = 0.45


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default a GPU, if present")
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        metavar="NAME",
        help=", ".join(CASES),
    )
    parser.add_argument(
        "--datasets", nargs="+", default=["pokec_z", "dblp"], help="for models and attacks"
    )
    parser.add_argument("--link-datasets", nargs="+", default=["cora"], help="for decoders")
    parser.add_argument("--seeds", type=int, default=10, help="the sweep's seed count")
    parser.add_argument(
        "--minutes",
        type=float,
        help="runs are shortened to fit this total; inf runs every seed at full length",
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="DIRECTORY",
        help="compare with this checkout on one CPU core, not with plain PyG",
    )
    arguments = parser.parse_args(argv)
    has_gpu = torch.cuda.is_available()
    arguments.device = arguments.device or ("cuda" if has_gpu and not arguments.baseline else "cpu")
    if arguments.device == "cuda" and (arguments.baseline or not has_gpu):
        parser.error("--device cuda needs a GPU, and cannot be combined with --baseline")
    if arguments.baseline and not (arguments.baseline / TIMING_SCRIPT).is_file():
        parser.error(f"--baseline: {arguments.baseline} has no {TIMING_SCRIPT}")
    if arguments.minutes is None:
        arguments.minutes = DEFAULT_MINUTES[arguments.device]
    if arguments.seeds < 1 or not arguments.minutes > 0:
        parser.error("--seeds and --minutes must be positive")
    return arguments


def list_rows(arguments):
    """Return (method, dataset) pairs. Edge attacks, whose time is hardest to limit, are last."""
    rows = [
        (method, dataset)
        for method in arguments.methods
        for dataset in (arguments.link_datasets if method in DECODER_CASES else arguments.datasets)
    ]
    return sorted(rows, key=lambda row: row[0] in ATTACK_CASES and "nifa" not in row[0])


def describe_machine(device):
    if device == "cuda":
        name = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        cpu_info = Path("/proc/cpuinfo")
        lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
        models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        name = f"One core of {models[0] if models else platform.machine()}"
    return (
        f"{name}; Python {platform.python_version()}, torch {torch.__version__}, "
        f"PyG {torch_geometric.__version__}"
    )


def warm_up_cuda():
    """Initialize cuBLAS, cuSPARSE and cuSOLVER. Each row also warms up its own kernels."""
    matrix = torch.eye(64, device="cuda")
    torch.linalg.svdvals(matrix.to_sparse_csr() @ matrix @ matrix).sum().item()


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(comparison, arguments):
    """Print each row when it is measured, and return the number of rows that failed."""
    deadline, failure_count = time.monotonic() + 60 * arguments.minutes, 0
    device, rows, load_cached_graph = arguments.device, list_rows(arguments), cache(load_graph)
    print(f"{describe_machine(device)}; {arguments.seeds} seeds, float32.\n{comparison.caption}\n")
    print_row("method", "dataset", *comparison.columns)
    print_row(*["---"] * (2 + len(comparison.columns)))
    padding = [""] * (len(comparison.columns) - 1)
    for index, (method, dataset) in enumerate(rows):
        remaining_seconds = deadline - time.monotonic()
        if device == "cuda" and remaining_seconds < 0:
            print_row(method, dataset, "skipped: --minutes exceeded", *padding)
            continue
        # A CPU row gets at least half of the mean row time, since shorter timings are mostly noise.
        row_seconds = remaining_seconds / (len(rows) - index)
        if device == "cpu" and math.isfinite(row_seconds):
            row_seconds = max(row_seconds, 30 * arguments.minutes / len(rows))
        try:
            runner = create_runner(load_cached_graph(dataset), dataset, CASES[method], device)
            cells = comparison.measure_row(runner, CASES[method], BUDGET_FRACTION * row_seconds)
        except Exception as error:
            traceback.print_exc()
            reason = f"{type(error).__name__}: {error}".partition("\n")[0].replace("|", "/")
            cells, failure_count = [f"failed: {reason[:150]}", *padding], failure_count + 1
        print_row(method, dataset, *cells)
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
    return failure_count


def main(argv=None):
    arguments = parse_arguments(argv)
    if arguments.device == "cuda":
        warm_up_cuda()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.baseline:
            comparison = BaselineComparison(arguments.baseline, arguments.seeds, Path(directory))
        else:
            comparison = PlainComparison(arguments.device, arguments.seeds)
        return 1 if print_table(comparison, arguments) else 0


if __name__ == "__main__":
    sys.exit(main())
