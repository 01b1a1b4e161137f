"""How time and memory scale from a generated graph of Pokec-z's size to one ten times as large.

Each case is a short run in a new process. Generating the graph counts for memory, but not for time.
Memory is the peak resident size minus that after importing the libraries. Linux only.
"""

from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.graphs import GENERATED_SHAPES
from benchmarks.sweep_timing import create_runner, get_peak_memory
from benchmarks.timing import measure_seconds
from ray_fair.data.sources import load_dataset

BASE_SHAPE = GENERATED_SHAPES["pokec_sized"]
SHORT_NIFA = {
    "attack": "nifa",
    "attack.samples": 4,
    "attack.uncertainty_steps": 1,
    "attack.rounds": 1,
    "attack.steps": 3,
}
CASES = {
    "GCN, 10 epochs": {"model": "gcn", "model.epochs": 10},
    "FairVGNN, 3 epochs": {"model": "fairvgnn", "model.epochs": 3},
    "a short NIFA, then SGC": {"model": "sgc", "model.epochs": 1, **SHORT_NIFA},
    "the GCN decoder, 2 epochs": {"decoder": "gcn", "decoder.epochs": 2},
}


def measure_run(values, scale):
    """Return the seconds and the peak GiB of one run, with `scale` times the nodes of Pokec-z."""
    baseline_bytes = psutil.Process().memory_info().rss
    dataset = load_dataset(
        "synthetic_social", **BASE_SHAPE | {"nodes": BASE_SHAPE["nodes"] * scale}
    )
    runner = create_runner(dataset, "generated", values)
    elapsed_seconds = measure_seconds(lambda: runner.run(values))
    return elapsed_seconds, (get_peak_memory() - baseline_bytes) / 2**30


def main():
    print(__doc__)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for name, values in CASES.items():
            small, large = (
                executor.submit(measure_run, values, scale).result() for scale in (1, 10)
            )
            cells = [
                f"{before:.2g} → {after:.3g} {unit} ({after / before:.1f}×)"
                for before, after, unit in zip(small, large, ("s", "GiB"), strict=True)
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
