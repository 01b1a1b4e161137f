"""A space's own report section: its summary table, its Pareto plot and its parameter effects."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import pandas as pd

from ray_fair.core.objectives import Direction, get_metric_spec
from ray_fair.report.analysis.cells import (
    UNITS_NOTE,
    RowSpec,
    build_records,
    compute_row,
    format_row,
)
from ray_fair.report.analysis.samples import group_samples
from ray_fair.report.analysis.selection import (
    find_pareto_front,
    get_key_columns,
    group_by_split,
    group_runs,
)
from ray_fair.report.labels import (
    RECONSTRUCTION_NOTE,
    find_reconstructions,
    format_label,
    get_heading,
)
from ray_fair.report.render.figure import ReportFigure
from ray_fair.report.render.sweep_figures import MAX_PANEL_COUNT, draw_effects, draw_fronts
from ray_fair.report.render.terminal import (
    MAX_ERROR_COUNT,
    disambiguate_paths,
    find_varying_keys,
    format_constant_settings,
)
from ray_fair.report.table import ReportTable, TableSection

_METHOD_KEYS = ("encoder", "decoder", "decoder.edges", "model", "defense")
_CONDITION_KEYS = ("dataset", "protocol", "split_seed", "attack", "setting")
_POINTS_NOTE = (
    "Each point is one configuration's test mean, and a cross has a failed or collapsed run."
)


def expand_settings(runs: pd.DataFrame) -> pd.DataFrame:
    """Prepend a column for each key in the JSON column `settings`, as `load_results` has."""
    texts = runs["settings"].unique()
    keys = pd.DataFrame(map(json.loads, texts), index=texts).loc[runs["settings"]]
    return pd.concat([keys.set_axis(runs.index), runs.loc[:, "seed":]], axis=1)


class SweepReport:
    """The table and figures of one space's current runs on one task."""

    def __init__(self, name: str, runs: pd.DataFrame, ui_url: str | None) -> None:
        self.name, self._ui_url = name, ui_url
        self.runs = disambiguate_paths(expand_settings(runs).reset_index(drop=True))
        self._metric_spec = get_metric_spec(get_key_columns(self.runs))
        self._varying_keys = find_varying_keys(self.runs)
        self._samples = group_samples(self.runs)
        self._score, self._gap = self._metric_spec.scores[0], self._metric_spec.criterion[0]

    @cached_property
    def table(self) -> ReportTable:
        """Each configuration's test metrics."""
        keys = self._varying_keys
        columns = {get_heading(name): f"test_{name}" for name in self._metric_spec.displayed}
        rows = [
            compute_row(RowSpec(tuple(map(format_label, values)), sample.settings, columns), sample)
            for values, sample in zip(self.means[keys].to_numpy(object), self._samples, strict=True)
        ]
        notes = [self._constants_note, UNITS_NOTE]
        if names := {
            name for sample in self._samples for name in find_reconstructions(sample.settings)
        }:
            notes.append(f"{', '.join(sorted(names))}. {RECONSTRUCTION_NOTE}")
        error_counts = self.runs["error"].value_counts().head(MAX_ERROR_COUNT)
        notes += [f"{count} failed: {error}" for error, count in error_counts.items()]
        return ReportTable(
            name=self.name,
            title="Every configuration",
            header=[*keys, *columns, "Seeds"],
            label_column_count=len(keys),
            sections=[TableSection(rows=[format_row(row, self._ui_url) for row in rows])],
            notes=notes,
            records=[
                {key: sample.settings[key] for key in ("dataset", "protocol")} | record
                for row, sample in zip(rows, self._samples, strict=True)
                for record in build_records(row, keys)
            ],
        )

    @cached_property
    def means(self) -> pd.DataFrame:
        """One row per configuration: its keys, and its mean test score and gap in percent.

        `is_valid` is true if no run failed or collapsed, and `on_front` if the configuration is on
        the validation Pareto front.
        """
        first_runs = self.runs.iloc[[sample.row_indices[0] for sample in self._samples]]
        means = first_runs[[*get_key_columns(self.runs), "configuration"]].copy()
        for name in (self._score, self._gap):
            means[name] = [sample.compute_mean(f"test_{name}") for sample in self._samples]
        means["is_valid"] = [sample.is_valid for sample in self._samples]
        means["on_front"] = means["configuration"].isin(self._find_front_configurations())
        return means.reset_index(drop=True)

    @cached_property
    def pareto(self) -> ReportFigure:
        """The test score against the test gap."""
        # An attack's parameters share a panel, although each of their values has its own front.
        panel_keys = [key for key in self._condition_keys if not key.startswith("attack.")]
        panels = list(group_runs(self.means, panel_keys or ["dataset"]))
        method_keys = [key for key in self._varying_keys if key in _METHOD_KEYS]
        draw = partial(draw_fronts, panels, panel_keys, method_keys, self._score, self._gap)
        notes = [
            f"{_POINTS_NOTE} A ring marks a qualified configuration on the validation Pareto front "
            "of those with the same data and attack. Only runs that share a split have a front: "
            "set split_seed to get one.",
            *_describe_truncation(len(panels), "panels"),
        ]
        title = f"{get_heading(self._score)} against {get_heading(self._gap)}"
        return self._create_figure("pareto", title, notes, draw)

    @cached_property
    def effects(self) -> ReportFigure:
        """The test score and gap against each varying key."""
        keys, metrics = self._varying_keys, (self._score, self._gap)
        draw = partial(draw_effects, self.means, keys, metrics, self._constants_note)
        notes = [
            f"{_POINTS_NOTE} A line joins configurations that differ in nothing else. Values are "
            "sorted and evenly spaced.",
            *_describe_truncation(len(keys), "parameters"),
        ]
        return self._create_figure("effects", "Each parameter's effect", notes, draw)

    @property
    def _condition_keys(self) -> list[str]:
        """The varying keys that define the experimental condition, and so are never selected."""
        return [
            key
            for key in self._varying_keys
            if key.partition(".")[0] in _CONDITION_KEYS or key == "encoder.lm"
        ]

    @property
    def _constants_note(self) -> str:
        settings = format_constant_settings(self.runs, self._varying_keys)
        return f"In all runs: {settings}." if settings else ""

    def _create_figure(
        self, suffix: str, title: str, notes: Sequence[str], draw: Callable[[], Any]
    ) -> ReportFigure:
        name = f"{self.name} {suffix}"
        table = ReportTable(
            name=name, title=title, header=(), label_column_count=0, sections=(), notes=notes
        )
        has_points = bool(self._varying_keys) and self.means[self._score].notna().any()
        return ReportFigure(table, draw if has_points else None)

    def _find_front_configurations(self) -> set[str]:
        """Return the configurations on the front of a condition with a single split."""
        objectives: Mapping[str, Direction] = {
            f"val_{self._score}": "max",
            f"val_{self._gap}": "min",
        }
        configurations = set()
        for candidates in group_runs(self.runs, self._condition_keys or ["dataset"]):
            split_runs, *other_splits = group_by_split(candidates, self._metric_spec)
            if candidates["configuration"].nunique() > 1 and not other_splits:
                configurations |= set(find_pareto_front(split_runs, objectives)["configuration"])
        return configurations


def _describe_truncation(total_count: int, noun: str) -> list[str]:
    return (
        [f"The first {MAX_PANEL_COUNT} of {total_count} {noun}."]
        if total_count > MAX_PANEL_COUNT
        else []
    )
