"""The runs of one configuration, which are the only runs that a report averages."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

import numpy as np
import pandas as pd

from ray_fair.core.registry import Scalar
from ray_fair.report.analysis.remarks import REMARKS, count_remarks, format_remarks
from ray_fair.report.labels import get_display_scale


@dataclass(frozen=True, eq=False)
class SeedSample:
    """A view of one configuration's runs, one per seed. Index it by column name."""

    columns: Mapping[str, np.ndarray]
    """The columns of all runs."""
    row_indices: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column][self.row_indices]

    @property
    def run_count(self) -> int:
        return len(self.row_indices)

    @cached_property
    def settings(self) -> dict[str, Scalar]:
        return dict(json.loads(self["settings"][0]))

    @cached_property
    def spaces(self) -> set[str]:
        return {name for names in self["spaces"] for name in names.split("/")}

    @cached_property
    def finished_mask(self) -> np.ndarray:
        return np.asarray(self["status"] == "finished")

    @cached_property
    def is_valid(self) -> bool:
        """Whether the mean is meaningful. Failures bias it, and collapsed runs have no gaps."""
        return not self._remark_counts.keys() - {REMARKS["anpo"]}

    @property
    def remarks(self) -> str:
        return format_remarks(self._remark_counts)

    def get_values_by_seed(self, metric: str) -> dict[int, float]:
        """Return `metric` in display units, for the finished runs that define it."""
        if metric not in self.columns:
            return {}
        values = self[metric].astype(float) * get_display_scale(metric)
        is_defined = self.finished_mask & np.isfinite(values)
        seeds = self["seed"][is_defined]
        return dict(zip(seeds.tolist(), values[is_defined].tolist(), strict=True))

    def get_values(self, metric: str) -> np.ndarray:
        """Return the values of `get_values_by_seed` as an array."""
        return np.array(list(self.get_values_by_seed(metric).values()))

    def compute_mean(self, metric: str) -> float:
        """Return the mean of `get_values`, or NaN if there is none."""
        values = self.get_values(metric)
        return float(values.mean()) if len(values) else np.nan

    def build_url(self, ui_url: str | None) -> str | None:
        """Return the MLflow page that compares these runs, or None without `ui_url`."""
        if ui_url is None:
            return None
        runs, experiments = (
            quote(json.dumps(list(dict.fromkeys(self[column])), separators=(",", ":")))
            for column in ("run_id", "experiment")
        )
        return f"{ui_url}/#/compare-runs?runs={runs}&experiments={experiments}"

    @cached_property
    def _remark_counts(self) -> Counter[str]:
        return count_remarks(self.finished_mask, self["collapsed"], self["notes"])


def group_samples(runs: pd.DataFrame) -> list[SeedSample]:
    """Return one sample per configuration, ordered by first occurrence in `runs`."""
    columns = {name: runs[name].to_numpy() for name in runs.columns}
    groups = runs.groupby("configuration", sort=False).indices.values()
    return [SeedSample(columns, indices) for indices in sorted(groups, key=lambda rows: rows[0])]
