"""Model selection among configurations, based on validation metrics only."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from ray_fair.core.objectives import LINK_METRICS, Direction, MetricSpec, is_tunable
from ray_fair.core.pareto import count_dominating_candidates, get_cost_signs
from ray_fair.core.results import DEGENERATE
from ray_fair.core.utility import GAIN, compute_qualified_mask
from ray_fair.report.analysis.remarks import parse_note_names

_EPSILON = 1e-12


def get_key_columns(runs: pd.DataFrame) -> list[str]:
    """Return the columns that hold settings, which are those before `seed`."""
    return list(runs.columns[: runs.columns.get_loc("seed")])


def group_runs(runs: pd.DataFrame, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Group by `columns` in order of first occurrence, with missing values as a group."""
    return (group for _, group in runs.groupby(list(columns), dropna=False, sort=False))


def group_comparable_runs(
    runs: pd.DataFrame, searched_keys: Sequence[str] = ()
) -> Iterator[pd.DataFrame]:
    """Group the current runs that differ only in seed, hyperparameters and `searched_keys`."""
    keys = [k for k in get_key_columns(runs) if not is_tunable(k) and k not in searched_keys]
    return group_runs(runs[~runs["replaced"]], keys)


def group_by_split(runs: pd.DataFrame, metric_spec: MetricSpec) -> Iterator[pd.DataFrame]:
    """Group comparable `runs` by split, since one split's validation set overlaps another's test.

    Link runs under the `paper` protocol form one group, as in the authors' code.
    """
    if metric_spec is LINK_METRICS and runs["protocol"].iloc[0] == "paper":
        return iter([runs])
    return group_runs(runs.sort_values("split", kind="stable"), ["split"])


def select_configuration(
    runs: pd.DataFrame, metric_spec: MetricSpec, criterion: Mapping[str, Direction] | None = None
) -> pd.DataFrame:
    """Return the runs of the best qualified configuration, or no rows if none is qualified.

    Args:
        runs: A group from `group_by_split`.
        metric_spec: Provides the constrained metrics, and their tolerance below the best values.
        criterion: The metrics whose signed sum is optimized. By default, those of `metric_spec`.
    """
    criterion = criterion or {f"val_{name}": "min" for name in metric_spec.criterion}
    constrained_columns = [f"val_{name}" for name in metric_spec.constrained]
    means = _compute_qualified_means(
        runs, {**dict.fromkeys(constrained_columns, "max"), **criterion}
    )
    if means.empty:
        return runs.iloc[:0]
    lower_bounds = (
        means.loc[means[constrained_columns[0]].idxmax(), constrained_columns]
        - metric_spec.tolerance
    )
    eligible_means = means[(means[constrained_columns] >= lower_bounds - _EPSILON).all(axis=1)]
    return runs[
        runs["configuration"] == _compute_costs(eligible_means, criterion).sum(axis=1).idxmin()
    ]


def find_pareto_front(runs: pd.DataFrame, objectives: Mapping[str, Direction]) -> pd.DataFrame:
    """Return the runs of the qualified configurations that no other qualified one dominates."""
    costs = _compute_costs(_compute_qualified_means(runs, objectives), objectives)
    matrix = costs.to_numpy()
    front = costs.index[[not count_dominating_candidates(row, matrix) for row in matrix]]
    return runs[runs["configuration"].isin(front)]


def _compute_qualified_means(
    runs: pd.DataFrame, directions: Mapping[str, Direction]
) -> pd.DataFrame:
    """Return each qualified configuration's means. One failed or collapsed seed excludes it."""
    is_degenerate = (
        runs["notes"].map(lambda notes: DEGENERATE in parse_note_names(notes)).astype(bool)
    )
    is_invalid = runs["collapsed"] | is_degenerate | (runs["status"] != "finished")
    valid_runs = runs[~runs["configuration"].isin(runs.loc[is_invalid, "configuration"])]
    values = valid_runs.reindex(columns=["configuration", "seed", GAIN, *directions])
    means = values.groupby("configuration", sort=False).mean().dropna(subset=list(directions))
    means = means[compute_qualified_mask(means[GAIN])]
    pruned = _find_dominated_partial_configurations(
        values[values["configuration"].isin(means.index)], directions
    )
    return means.drop(index=pruned)


def _find_dominated_partial_configurations(
    values: pd.DataFrame, directions: Mapping[str, Direction]
) -> list[str]:
    """Return the configurations dominated, on their own seeds, by one with additional seeds.

    Otherwise a pruned trial could be selected through the variance of its few seeds.
    """
    seed_sets = values.groupby("configuration")["seed"].agg(frozenset)
    dominated = []
    for seeds in set(seed_sets):
        if supersets := [name for name, other_seeds in seed_sets.items() if other_seeds > seeds]:
            means = values[values["seed"].isin(seeds)].groupby("configuration").mean()
            costs = _compute_costs(means, directions)
            candidates = costs.loc[supersets].to_numpy()
            dominated += [
                name
                for name in seed_sets.index[seed_sets == seeds]
                if count_dominating_candidates(costs.loc[name].to_numpy(), candidates)
            ]
    return dominated


def _compute_costs(means: pd.DataFrame, directions: Mapping[str, Direction]) -> pd.DataFrame:
    return means[list(directions)] * get_cost_signs(directions)
