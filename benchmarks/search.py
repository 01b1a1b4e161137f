"""How many runs an Optuna search needs to find the best configuration of `fairvgnn_grid` on DBLP.

The 24 configurations train on the clean graph for 100 epochs, with one split and four seeds. Runs
that the store lacks are trained first, so each search only replays stored results. The best
configurations have the best mean validation objective. A search has found one when all of its seeds
have run, and every run up to the end of that batch is counted.
"""

import statistics
from collections import Counter, defaultdict

from ray_fair.core.objectives import NODE_METRICS
from ray_fair.core.paths import Paths
from ray_fair.engine.search import run_optuna_search
from ray_fair.engine.sweep import run_sweep
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import load_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store

SEED_COUNT = 4
SEARCH_COUNT = 20
OVERRIDES = {"dataset": "dblp", "attack": "none", "split_seed": 1, "model.epochs": 100}


def load_search_space(**options):
    return load_space("fairvgnn_grid", None, OVERRIDES, {"seeds": f"1-{SEED_COUNT}", **options})


def find_best_configurations(runs, results, objective):
    """Return the keys of the configurations with the best sum of `objective` over their seeds."""
    sign, totals = 1 if NODE_METRICS.directions[objective] == "min" else -1, defaultdict(float)
    for run in runs:
        result = results[run.training.key]
        cost = float("inf") if result.is_degenerate else sign * result.metrics[objective]
        totals[run.configuration_key] += cost
    return {key for key, total in totals.items() if total <= min(totals.values()) + 1e-12}


def replay_search(space, datasets, results, best_keys):
    """Return the run count until one of `best_keys` was found (or None), and the total count."""
    configuration_by_run, run_counts = {}, []

    def get_stored_results(runs):
        configuration_by_run.update({run.key: run.configuration_key for run in runs})
        if any(Counter(configuration_by_run.values())[key] == SEED_COUNT for key in best_keys):
            run_counts.append(len(configuration_by_run))
        return results

    run_optuna_search(space, datasets, get_stored_results)
    return next(iter(run_counts), None), len(configuration_by_run)


def main():
    print(__doc__)
    paths = Paths.resolve()
    run_sweep(paths, load_search_space())
    store = Store(paths.store, paths.home)
    datasets = DatasetCache(paths, store)
    runs = plan_grid(load_search_space(), datasets.prepare_dataset)
    results = store.read_finished_runs(run.training.key for run in runs)
    for objective in NODE_METRICS.objectives:
        best_keys = find_best_configurations(runs, results, objective)
        for pruning in ({}, {"prune": True}):
            options = {"search": "optuna", "objectives": objective, **pruning}
            spaces = [
                load_search_space(**options, search_seed=seed) for seed in range(SEARCH_COUNT)
            ]
            counts_until_best, total_counts = zip(
                *(replay_search(space, datasets, results, best_keys) for space in spaces),
                strict=True,
            )
            successful_counts = [count for count in counts_until_best if count]
            median_count = statistics.median(successful_counts) if successful_counts else "-"
            print(
                f"| {objective}, {len(best_keys)} best | {pruning} "
                f"| {len(successful_counts)}/{SEARCH_COUNT} found "
                f"| median {median_count} of {len(runs)} runs "
                f"| whole search {statistics.median(total_counts)} |"
            )


if __name__ == "__main__":
    main()
