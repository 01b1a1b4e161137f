"""Peak memory of a process that trains one decoder on Pokec-n for 3 epochs.

The generated embeddings have 1,024 dimensions, like those of RoBERTa-large.
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import link_graphs
from ray_fair.pipelines import link_plan
from tests.harness import InMemoryRunner

CASES = [
    {"decoder": "gcn", "decoder.edges": "all"},
    {"decoder": "gat", "decoder.edges": "dropedge"},
    {"decoder": "fairgt"},
    {"decoder": "gfame"},
    {"decoder": "gcn", "decoder.hidden": 800},
]


def measure_peak_gib(values):
    output = InMemoryRunner(link_graphs.load_pokec_n(1024), link_plan).run(
        values | {"decoder.epochs": 3}
    )
    assert output.error is None, output.error
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**30


def main():
    print(__doc__)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for values, peak_gib in zip(CASES, pool.map(measure_peak_gib, CASES), strict=True):
            settings = " ".join(f"{key}={value}" for key, value in values.items())
            print(f"| Peak memory, {settings} | {peak_gib:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
