"""Pareto dominance."""

from collections.abc import Mapping

import numpy as np

from ray_fair.core.objectives import Direction


def get_cost_signs(directions: Mapping[str, Direction]) -> np.ndarray:
    """Return the factor, 1 or -1, that turns each objective into a cost to minimize."""
    return np.array([1 if direction == "min" else -1 for direction in directions.values()])


def count_dominating_candidates(costs: np.ndarray, candidates: np.ndarray) -> int:
    """Count the rows of `candidates` that Pareto-dominate `costs` (lower is better)."""
    return int(((candidates <= costs).all(axis=1) & (candidates < costs).any(axis=1)).sum())
