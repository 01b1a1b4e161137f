"""Draws a sweep's two figures, from the rows of `SweepReport.means`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ray_fair.report.labels import format_label, get_heading
from ray_fair.report.render.figure import (
    add_legend,
    create_subfigures,
    get_color,
    get_marker,
    wrap_text,
)
from ray_fair.spaces.keys import CATALOGS

MAX_PANEL_COUNT = 12


def draw_fronts(
    panels: Sequence[pd.DataFrame],
    panel_keys: Sequence[str],
    method_keys: Sequence[str],
    score: str,
    gap: str,
) -> Any:
    """Return a Matplotlib figure of the column `score` against the column `gap`.

    Args:
        panels: The configurations of each panel.
        panel_keys: The keys whose values are in a panel's title.
        method_keys: The keys whose values determine a point's color and marker.
        score: The column on the y axis.
        gap: The column on the x axis.
    """
    panels = panels[:MAX_PANEL_COUNT]
    figure, subfigures = create_subfigures(
        len(panels), column_count=2 if method_keys else 3, relative_width=1.5 if method_keys else 1
    )
    style_indices: dict[str, int] = {}
    for means, subfigure in zip(panels, subfigures, strict=True):
        axes, rows, handles = subfigure.subplots(), means.to_dict("records"), {}
        methods = np.array([_format_settings(row, method_keys) for row in rows])
        for method, points in means.groupby(methods, sort=False):
            style_index = style_indices.setdefault(method, len(style_indices))
            handle = _draw_markers(axes, points[gap].to_numpy(), points, score, style_index)
            handles[wrap_text(method, 24)] = handle
        front = means[means["on_front"]]
        axes.plot(front[gap], front[score], "o", ms=11, mfc="none", mec="#222")
        axes.set(xlabel=f"{get_heading(gap)} (%)", ylabel=f"{get_heading(score)} (%)")
        axes.margins(0.08)
        title = _format_settings(rows[0], list(dict.fromkeys(["dataset", "protocol", *panel_keys])))
        subfigure.suptitle(wrap_text(title, 60 if method_keys else 44))
        if method_keys:
            add_legend(axes, list(handles.values()), list(handles))
    return figure


def draw_effects(
    means: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str], title: str
) -> Any:
    """Return a Matplotlib figure of the two `metrics` against each of `keys`."""
    from matplotlib.collections import LineCollection

    plotted_keys = keys[:MAX_PANEL_COUNT]
    figure, subfigures = create_subfigures(len(plotted_keys), column_count=2, relative_width=1.6)
    for key, subfigure in zip(plotted_keys, subfigures, strict=True):
        points = means[means[key].notna()]
        positions, ticks = _compute_positions(points[key])
        series = _group_series(points, key, keys, positions)
        alpha = min(0.6, max(0.05, 3 / max(len(series), 1) ** 0.75))
        tick_style = {"rotation": 40, "ha": "right"} if sum(map(len, ticks.values())) > 22 else {}
        for index, (axes, metric) in enumerate(zip(subfigure.subplots(1, 2), metrics, strict=True)):
            coordinates = np.column_stack([positions, points[metric]])
            lines = [coordinates[rows] for rows in series]
            axes.add_collection(LineCollection(lines, colors=get_color(index), alpha=alpha, lw=1))
            _draw_markers(axes, positions, points, metric, index)
            axes.set_xticks(list(ticks), list(ticks.values()), **tick_style)
            axes.set(xlabel=key, ylabel=f"{get_heading(metric)} (%)")
            axes.margins(x=0.12)
    figure.suptitle(wrap_text(title, 75 if len(plotted_keys) == 1 else 140))
    return figure


def _group_series(
    points: pd.DataFrame, key: str, keys: Sequence[str], positions: np.ndarray
) -> list[np.ndarray]:
    """Return the indices of rows that differ only in `key` and its sub-keys, sorted by position."""
    other_keys = [other for other in keys if not f"{other}.".startswith(f"{key}.")]
    series_ids = (
        points.groupby(other_keys or np.zeros(len(points)), dropna=False).ngroup().to_numpy()
    )
    order = np.lexsort((positions, series_ids))
    series = np.split(order, np.flatnonzero(np.diff(series_ids[order])) + 1)
    return [rows for rows in series if len(rows) == len(set(positions[rows])) > 1]


def _draw_markers(
    axes: Any, x: np.ndarray, points: pd.DataFrame, metric: str, style_index: int
) -> Any:
    y, is_valid = points[metric].to_numpy(), points["is_valid"].to_numpy()
    color, marker, marker_size = (
        get_color(style_index),
        get_marker(style_index),
        5 if len(x) < 100 else 2.5,
    )
    axes.plot(x[~is_valid], y[~is_valid], "x", color=color)
    return axes.plot(x[is_valid], y[is_valid], marker, color=color, alpha=0.7, ms=marker_size)[0]


def _format_settings(row: Any, keys: Sequence[str]) -> str:
    """Join `key=value` pairs. A method or dataset is shown without its key."""
    return ", ".join(
        format_label(row[key])
        if key in CATALOGS and row[key] != "none"
        else f"{key}={format_label(row[key])}"
        for key in keys
        if pd.notna(row[key])
    )


def _compute_positions(column: pd.Series) -> tuple[np.ndarray, dict[float, str]]:
    """Return each value's rank as its x coordinate, which suits any scale, and the tick labels."""
    is_numeric = pd.api.types.is_numeric_dtype(column)
    positions, values = pd.factorize(column, sort=is_numeric)
    ticks = np.linspace(0, len(values) - 1, min(len(values), 7 if is_numeric else 12)).round()
    return positions, {tick: format_label(values[int(tick)]) for tick in ticks}
