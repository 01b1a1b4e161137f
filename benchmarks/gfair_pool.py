"""G-FairAttack's `search: pool` compared with `search: full`, at an equal budget.

The script prints the surrogate's parity gap on the test nodes: the mean, and each seed's value.
"""

from dataclasses import replace

import numpy as np

from ray_fair.core.seeds import create_rng, derive_seed
from ray_fair.data.dataset import TEST, UNKNOWN
from ray_fair.data.graph import to_undirected_edges
from ray_fair.data.sources import load_dataset
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.gfair.attack import select_flips
from ray_fair.node.attacks.gfair.flips import FlipEvaluator
from ray_fair.node.attacks.gfair.surrogate import fit_surrogate
from ray_fair.node.attacks.params import GFairParams
from ray_fair.node.graph import Graph
from ray_fair.node.task import Task, split_nodes

SEEDS = range(4, 9)
FLIP_BUDGET = 20


def extract_edges(adjacency):
    return to_undirected_edges(np.stack(adjacency.nonzero(), 1), adjacency.shape[0])


def load_labelled_dblp():
    """Return DBLP's subgraph of the nodes that have both a label and a group."""
    dblp = load_dataset("dblp")
    nodes = np.flatnonzero((dblp.labels != UNKNOWN) & (dblp.sensitive != UNKNOWN))
    return replace(
        dblp,
        features=dblp.features[nodes],
        edges=extract_edges(Graph.from_dataset(dblp).build_adjacency()[nodes][:, nodes]),
        labels=dblp.labels[nodes],
        sensitive=dblp.sensitive[nodes],
    )


def compute_gaps(dataset, seed):
    """Yield the gap of the clean graph, then after the `pool` and the `full` search."""
    task, test_nodes = Task.from_dataset(dataset, seed, Backend()), split_nodes(dataset, seed)[TEST]
    weight, bias = fit_surrogate(task, GFairParams(), "strict", derive_seed(seed, "surrogate"))
    yield FlipEvaluator(task.graph, weight, bias, task.train, test_nodes).compute_gap()
    for search in ("pool", "full"):
        evaluator = FlipEvaluator(task.graph, weight, bias, task.train, test_nodes)
        params = GFairParams(budget=FLIP_BUDGET, search=search)
        yield select_flips(evaluator, params, create_rng(seed, "candidates"))[1]


def main():
    datasets = {
        "NBA": load_dataset("nba"),
        "DBLP's labelled subgraph": load_labelled_dblp(),
        "synthetic": load_dataset("synthetic_social", nodes=1000, degree=8.0, labelled=0.5),
    }
    for name, dataset in datasets.items():
        table = np.transpose([list(compute_gaps(dataset, seed)) for seed in SEEDS])
        for search, row in zip(("clean", "pool", "full"), table, strict=True):
            by_seed = " ".join(f"{gap:.3f}" for gap in row)
            label = f"{name}, {dataset.stats.nodes} nodes"
            print(f"| {label} | {search} | {row.mean():.3f} | {by_seed} |")


if __name__ == "__main__":
    print(__doc__)
    main()
