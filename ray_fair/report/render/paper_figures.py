"""Draws a paper's figures. Their points are computed as the cells of a table."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from ray_fair.report.analysis.cells import (
    RowResult,
    SectionResult,
    TableSpec,
    compute_sections,
    format_table,
)
from ray_fair.report.analysis.matching import ConfigurationIndex
from ray_fair.report.labels import format_count, get_display_scale, is_score
from ray_fair.report.render.figure import (
    ReportFigure,
    add_legend,
    create_subfigures,
    get_color,
    get_marker,
    wrap_text,
)


@dataclass(frozen=True, kw_only=True)
class FigureSpec(TableSpec):
    """A row's last label is its x coordinate, and its other labels name its series."""

    kind: Literal["points", "lines", "curves", "scatter"]
    """`curves` are lines that may end early. `scatter` uses the two columns as x and y."""


def build_figure(spec: FigureSpec, index: ConfigurationIndex, ui_url: str | None) -> ReportFigure:
    """Return the figure `spec` for the runs in `index`. Its image is rendered lazily."""
    sections = compute_sections(spec, index)
    if spec.kind == "curves":
        sections = [replace(section, rows=_drop_empty_steps(section.rows)) for section in sections]
    drawable = [section for section in sections if _is_drawable(section)]
    draw = partial(_draw_figure, spec, drawable) if drawable else None
    return ReportFigure(format_table(spec, sections, ui_url), draw)


def _is_drawable(section: SectionResult) -> bool:
    """Return whether `section` has enough runs to be plotted.

    That requires all rows, or several configurations of which one is from the figure's own space.
    """
    samples, group = {row.sample for row in section.rows if row.sample}, section.group
    is_from_own_space = len(samples) > 1 and any(group.spec.space in s.spaces for s in samples)
    return any(map(_has_values, section.rows)) and (is_from_own_space or all(group.matches))


def _has_values(row: RowResult) -> bool:
    return any(len(cell.values) for cell in row.cells.values())


def _drop_empty_steps(rows: Sequence[RowResult]) -> list[RowResult]:
    return [row for row in rows if _has_values(row) or row.spec.labels[-1] == "0"]


def _draw_figure(spec: FigureSpec, sections: Sequence[SectionResult]) -> Any:
    columns = list(spec.rows[0].metrics)
    has_one_panel = spec.kind == "scatter" or len(columns) == 1
    figure, subfigures = create_subfigures(
        len(sections),
        column_count=3 if has_one_panel else 1,
        relative_width=1 if has_one_panel else 3,
    )
    figure.suptitle(spec.title, fontweight="bold")
    for section, subfigure in zip(sections, subfigures, strict=True):
        subfigure.suptitle(wrap_text(_format_title(section), 44 if has_one_panel else 130))
        if spec.kind == "scatter":
            _draw_scatter(subfigure.subplots(), section.rows, columns)
            continue
        series = defaultdict(list)
        for row in section.rows:
            series[", ".join(row.spec.labels[:-1])].append(row)
        panels = subfigure.subplots(1, len(columns), squeeze=False)[0]
        for axes, column in zip(panels, columns, strict=True):
            handles = [
                _draw_points(axes, rows, column, index, len(series))
                if spec.kind == "points"
                else _draw_line(axes, rows, column, index)
                for index, rows in enumerate(series.values())
            ]
            metric = spec.rows[0].metrics[column]
            axes.set(xlabel=spec.label_headings[-1], ylabel=_format_axis_label(column, metric))
            if spec.kind == "points" and not is_score(metric):
                axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if len(series) > 1:
            add_legend(panels[-1], handles, list(series))
    return figure


def _format_title(section: SectionResult) -> str:
    samples = {row.sample for row in section.rows if row.sample}
    run_counts = sorted({sample.run_count for sample in samples})
    details = format_count(run_counts[-1], "seed")
    if len(run_counts) > 1:
        details = f"{run_counts[0]} to {details}"
    if not all(sample.is_valid for sample in samples):
        details += ", some failed or collapsed"
    return f"{section.group.heading} ({details})"


def _format_axis_label(column: str, metric: str) -> str:
    return f"{column} (%)" if get_display_scale(metric) > 1 else column


def _compute_moments(rows: Sequence[RowResult], column: str) -> np.ndarray:
    """Return means and standard deviations, shape (2, rows), with NaN for a row without runs."""
    samples = [row.cells[column].values for row in rows]
    return np.array(
        [(values.mean(), values.std()) if len(values) else (np.nan, np.nan) for values in samples]
    ).T


def _draw_line(axes: Any, rows: Sequence[RowResult], column: str, series_index: int) -> Any:
    labels, color = [row.spec.labels[-1] for row in rows], get_color(series_index)
    x = [float(label) for label in labels]
    means, stds = _compute_moments(rows, column)
    axes.fill_between(x, means - stds, means + stds, color=color, alpha=0.15, lw=0)
    if len(x) > 1:
        axes.set_xticks(x, labels)
    return axes.plot(x, means, color=color, marker=get_marker(series_index))[0]


def _draw_points(
    axes: Any, rows: Sequence[RowResult], column: str, series_index: int, series_count: int
) -> Any:
    positions = np.arange(len(rows)) + 0.3 * (series_index - (series_count - 1) / 2)
    color, marker = get_color(series_index), get_marker(series_index)
    for position, row in zip(positions, rows, strict=True):
        values = row.cells[column].values
        axes.plot(np.full(len(values), position + 0.1), values, ".", color=color, alpha=0.35)
    axes.set_xticks(range(len(rows)), [wrap_text(row.spec.labels[-1], 10) for row in rows])
    axes.set_xlim(-0.5, len(rows) - 0.5)
    return axes.errorbar(positions, *_compute_moments(rows, column), fmt=marker, color=color)


def _draw_scatter(axes: Any, rows: Sequence[RowResult], columns: Sequence[str]) -> None:
    (x, x_std), (y, y_std) = (_compute_moments(rows, column) for column in columns)
    handles = {
        row.spec.labels[-1]: axes.errorbar(
            x[index],
            y[index],
            y_std[index],
            x_std[index],
            fmt=get_marker(index),
            color=get_color(index),
        )
        for index, row in enumerate(rows)
        if _has_values(row)
    }
    x_label, y_label = (
        _format_axis_label(column, rows[0].spec.metrics[column]) for column in columns
    )
    axes.set(xlabel=x_label, ylabel=y_label)
    add_legend(axes, list(handles.values()), list(handles))
