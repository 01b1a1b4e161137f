"""Computes a table's cells from the runs, and compares each with its published value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ray_fair.report import statistics
from ray_fair.report.analysis.matching import (
    ComparisonGroup,
    ConfigurationIndex,
    FilterMatch,
    ItemSpec,
    RunFilter,
)
from ray_fair.report.analysis.samples import SeedSample
from ray_fair.report.labels import (
    RECONSTRUCTION_NOTE,
    find_reconstructions,
    get_display_scale,
    is_score,
)
from ray_fair.report.table import ReportTable, TableCell, TableSection

UNITS_NOTE = "Mean ± population standard deviation over seeds; rates are test results in percent."
PUBLISHED_NOTE = (
    "The published value is below ours, or in brackets. n/c: not comparable. †: it is suspect."
)


@dataclass(frozen=True, kw_only=True)
class PublishedValue:
    mean: float | None
    std: float | None
    text: str
    run_count: int
    note: str = ""
    incomparable_reason: str = ""
    """Why no ray_fair run can be compared with this value."""

    @property
    def is_suspect(self) -> bool:
        return self.note.startswith("suspect")


@dataclass(frozen=True)
class RowSpec:
    labels: tuple[str, ...]
    run_filter: RunFilter
    metrics: Mapping[str, str]
    """The metric name for each column heading."""
    published: Mapping[tuple[str, str], PublishedValue] = field(default_factory=dict)
    """By dataset and column heading."""


@dataclass(frozen=True, kw_only=True)
class TableSpec(ItemSpec):
    label_headings: Sequence[str]
    rows: Sequence[RowSpec]
    notes: Sequence[str] = ()
    describe_rows: Callable[[Sequence[RowResult]], str] | None = None
    """Returns an additional note on the rows of one section."""

    @property
    def filters(self) -> Sequence[RunFilter]:
        return [row.run_filter for row in self.rows]


@dataclass(frozen=True, kw_only=True, eq=False)
class CellResult:
    values: np.ndarray
    """One for each finished run that defines the metric."""
    published: PublishedValue | None = None
    verdict: str = ""
    incomparable_reasons: Sequence[str] = ()
    difference: statistics.MeanEstimate | None = None


@dataclass(frozen=True)
class RowResult:
    spec: RowSpec
    sample: SeedSample | None
    cells: Mapping[str, CellResult]
    """By column heading."""


@dataclass(frozen=True)
class SectionResult:
    group: ComparisonGroup
    rows: Sequence[RowResult]


def compute_sections(spec: TableSpec, index: ConfigurationIndex) -> list[SectionResult]:
    """Return the table's values for each dataset, protocol and set of deviations in `index`."""
    sections = []
    for group in index.find_groups(spec):
        pairs = zip(spec.rows, group.matches, strict=True)
        sections.append(
            SectionResult(group, [_compare_row(*pair, group.dataset) for pair in pairs])
        )
    return sections


def compute_row(spec: RowSpec, sample: SeedSample) -> RowResult:
    """Return a row without published values."""
    cells = {
        name: CellResult(values=sample.get_values(metric)) for name, metric in spec.metrics.items()
    }
    return RowResult(spec, sample, cells)


def _compare_row(spec: RowSpec, match: FilterMatch | None, dataset: str) -> RowResult:
    cells = {
        name: _compare_cell(match, metric, spec.published.get((dataset, name)))
        for name, metric in spec.metrics.items()
    }
    return RowResult(spec, match.sample if match else None, cells)


def _compare_cell(
    match: FilterMatch | None, metric: str, published: PublishedValue | None
) -> CellResult:
    if match is None:
        return CellResult(values=np.empty(0), published=published, verdict=statistics.NOT_RUN)
    sample, values = match.sample, match.sample.get_values(metric)
    if published is None or published.mean is None:
        return CellResult(values=values, published=published)
    reasons, difference = _list_incomparable_reasons(match, published), None
    if reasons:
        verdict = statistics.NOT_COMPARABLE
    elif published.is_suspect:
        verdict = statistics.SUSPECT
    elif not sample.is_valid or len(values) < max(statistics.MIN_SEED_COUNT, sample.run_count):
        verdict = statistics.UNDECIDED
    else:
        difference = statistics.estimate_difference(
            values, published.mean, published.std, published.run_count
        )
        margin = statistics.SCORE_MARGIN if is_score(metric) else statistics.GAP_MARGIN
        verdict = statistics.classify_agreement(difference, margin)
    return CellResult(
        values=values,
        published=published,
        verdict=verdict,
        incomparable_reasons=reasons,
        difference=difference,
    )


def _list_incomparable_reasons(match: FilterMatch, published: PublishedValue) -> list[str]:
    settings, reasons = match.sample.settings, []
    if settings["protocol"] != "paper":
        reasons.append("the published runs used the paper protocol")
    if match.deviations:
        reasons.append("these are not the paper's settings")
    reasons += [f"{name} is a reconstruction" for name in find_reconstructions(settings)]
    if published.incomparable_reason:
        reasons.append(published.incomparable_reason)
    return reasons


def format_table(
    spec: TableSpec, sections: Sequence[SectionResult], ui_url: str | None
) -> ReportTable:
    """Format the result of `compute_sections`. With `ui_url`, each row links to its runs."""
    notes = [UNITS_NOTE]
    if any(row.published for row in spec.rows):
        notes.append(PUBLISHED_NOTE)
    notes += spec.notes
    if any(map(find_reconstructions, spec.filters)):
        notes.append(RECONSTRUCTION_NOTE)
    records = []
    for section in sections:
        group, command = section.group, section.group.command
        shared_fields = {
            "dataset": group.dataset,
            "protocol": None if group.is_empty else group.protocol,
            "settings": " ".join(group.notes),
        }
        for row in section.rows:
            records += [
                shared_fields | record
                for record in build_records(row, spec.label_headings, command)
            ]
    return ReportTable(
        name=spec.name,
        title=spec.title,
        header=[*spec.label_headings, *spec.rows[0].metrics, "Seeds"],
        label_column_count=len(spec.label_headings),
        sections=[_format_section(spec, section, ui_url) for section in sections],
        notes=notes,
        records=records,
    )


def _format_section(spec: TableSpec, section: SectionResult, ui_url: str | None) -> TableSection:
    group, cells = section.group, [cell for row in section.rows for cell in row.cells.values()]
    description = spec.describe_rows(section.rows) if spec.describe_rows else ""
    notes = [description, *group.notes] if description else group.notes
    if reasons := dict.fromkeys(reason for cell in cells for reason in cell.incomparable_reasons):
        notes.append(f"Not comparable: {'; '.join(reasons)}.")
    return TableSection(
        heading=group.heading,
        rows=[format_row(row, ui_url) for row in section.rows],
        notes=notes,
        verdict=statistics.NOT_RUN if group.is_empty else "",
        command=group.command,
    )


def format_row(row: RowResult, ui_url: str | None) -> list[TableCell]:
    """Return the label cells, the metric cells and the seed count of `row`."""
    sample, seed_cell = row.sample, TableCell()
    if sample:
        remarks = f" ({sample.remarks})" if sample.remarks else ""
        seed_cell = TableCell(
            f"{sample.run_count}{remarks}",
            url=sample.build_url(ui_url),
            tooltip=f"Seeds {', '.join(map(str, sorted(sample['seed'])))}",
        )
    cells = [_format_cell(cell, row.spec.metrics[name], sample) for name, cell in row.cells.items()]
    return [*map(TableCell, row.spec.labels), *cells, seed_cell]


def _format_cell(cell: CellResult, metric: str, sample: SeedSample | None) -> TableCell:
    text = _format_values(cell.values, metric, sample) if sample else statistics.NOT_RUN
    if not (published := cell.published):
        return TableCell(text)
    details = list(cell.incomparable_reasons)
    if cell.difference:
        low, high = cell.difference.interval
        details.append(f"ours minus published: {cell.difference.mean:+.2f} [{low:.2f}, {high:.2f}]")
    if published.note:
        details.append(f"published: {published.note}")
    published_text = f"{published.text}†" if published.is_suspect else published.text
    return TableCell(text, published_text, cell.verdict, "; ".join(details))


def _format_values(values: np.ndarray, metric: str, sample: SeedSample) -> str:
    if not len(values):
        return "undefined" if sample.finished_mask.any() else "failed"
    if get_display_scale(metric) > 1:
        format_spec = ".2f"
    else:
        format_spec = ",.0f" if values.mean() >= 100 else ".3g"
    text = format(values.mean(), format_spec)
    if len(values) > 1:
        text += f" ± {values.std():{format_spec}}"
    if len(values) < sample.run_count:
        text += f" ({len(values)} of {sample.run_count})"
    return text


def build_records(
    row: RowResult, label_headings: Sequence[str], command: str = ""
) -> list[dict[str, Any]]:
    """Return one CSV record per cell of `row`. A row without runs includes `command`."""
    sample, records = row.sample, []
    for name, cell in row.cells.items():
        values, published = cell.values, cell.published
        low, high = cell.difference.interval if cell.difference else (None, None)
        records.append(
            {
                **dict(zip(label_headings, row.spec.labels, strict=True)),
                "metric": row.spec.metrics[name],
                "mean": values.mean() if len(values) else None,
                "std": values.std() if len(values) > 1 else None,
                "seeds": len(values),
                "runs": sample.run_count if sample else 0,
                "remarks": sample.remarks if sample else "",
                "published_mean": published.mean if published else None,
                "published_std": published.std if published else None,
                "published_note": published.note if published else "",
                "verdict": cell.verdict,
                "reasons": "; ".join(cell.incomparable_reasons),
                "difference_low": low,
                "difference_high": high,
                "run_ids": " ".join(sample["run_id"]) if sample else "",
                "command": "" if sample else command,
            }
        )
    return records
