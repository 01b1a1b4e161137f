"""Sweep, attack and reproduce graph-fairness studies."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray_fair.core.errors import InputError, RunError
from ray_fair.core.objectives import substitute_group_names
from ray_fair.core.paths import PathArgument, Paths

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["InputError", "RunError", "load_results", "run"]


def run(
    values: Mapping[str, Any],
    seed: int = 1,
    *,
    retrain: bool = False,
    home: PathArgument = None,
    store: PathArgument = None,
    data: PathArgument = None,
    tracking_uri: str | None = None,
) -> dict[str, float]:
    """Train one configuration in this process and return its metrics, as fractions.

    Args:
        values: The configuration, such as `{"dataset": "nba", "model": "gcn", "model.lr": 0.01}`.
        seed: The seed of the run.
        retrain: Train even if the store has a result for this run.
        home: The directory that contains the default store, data and MLflow database.
        store: The directory or bucket URI of the store.
        data: The directory of the built-in datasets.
        tracking_uri: The MLflow tracking URI.

    Returns:
        The metrics by name. An undefined metric is absent.

    Raises:
        InputError: If `values` or a file is invalid.
        RunError: If training fails. An exception that a method raised is its `__cause__`.
    """
    from ray_fair.spaces.space import create_single_run_space

    space = create_single_run_space(values, seed)
    paths = Paths.resolve(home, store, data, tracking_uri)

    from ray_fair.engine.local import run_locally

    result = run_locally(paths, space, retrain=retrain)
    return substitute_group_names(result.metrics, result.groups)


def load_results(
    space: str,
    *,
    replaced: bool = False,
    home: PathArgument = None,
    tracking_uri: str | None = None,
) -> "pd.DataFrame":  # noqa: UP037 (unquoted, inspect.signature would raise NameError)
    """Return a table with a row for each recorded run of a space.

    Args:
        space: The name or the path of the space. `run` records under `single_runs`.
        replaced: Include the runs that are outdated or were replaced by newer ones.
        home: The directory that contains the default MLflow database.
        tracking_uri: The MLflow tracking URI.

    Raises:
        InputError: If no run of `space` is recorded.
    """
    from ray_fair.tracking.dataframes import read_results

    paths = Paths.resolve(home, tracking_uri=tracking_uri)
    return read_results(paths, str(space), replaced=replaced)
