"""Peak memory of one process with the workload of a `fairvgnn_grid` worker. Linux only.

The process loads the graph, runs short NIFA attacks, and trains the pack with the most attacked
graphs for 33 epochs, which fills the trainer's buffer.
"""

from itertools import product

from benchmarks.graphs import load_graph
from benchmarks.options import create_parser
from benchmarks.sweep_timing import get_peak_memory
from ray_fair.pipelines import node_plan
from ray_fair.spaces.packs import form_packs
from tests.harness import InMemoryRunner

VALUES = {
    "model": "fairvgnn",
    "model.epochs": 33,
    "attack": "nifa",
    "attack.uncertainty_steps": 1,
    "attack.rounds": 2,
    "attack.steps": 2,
}


def main(argv=None):
    parser = create_parser(__doc__)
    parser.add_argument("--dataset", default="pokec_z")
    arguments = parser.parse_args(argv)
    print(__doc__)
    runner = InMemoryRunner(
        load_graph(arguments.dataset), node_plan, arguments.dataset, arguments.device
    )
    runs = [
        runner.plan(VALUES | {"model.eps": eps}, seed)
        for eps, seed in product([0.01, 0.1, 1.0], range(1, 11))
    ]
    pack = max(form_packs(runs), key=lambda pack: len({run.pack_order for run in pack}))
    runner.train(pack)
    label = f"Peak memory, a pack of {len(pack)}, {arguments.dataset}"
    print(f"| {label} | {get_peak_memory() / 2**30:.2f} GiB |")


if __name__ == "__main__":
    main()
