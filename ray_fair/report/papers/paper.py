"""A paper's specification, and the conversion of its published values to table specifications."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ray_fair.report.analysis.cells import PUBLISHED_NOTE, PublishedValue, RowSpec, TableSpec
from ray_fair.report.analysis.claims import ClaimSpec
from ray_fair.report.analysis.matching import RunFilter, get_expected_stats
from ray_fair.report.labels import get_display_name, get_heading
from ray_fair.report.render.paper_figures import FigureSpec
from ray_fair.report.table import ReportTable, TableCell, TableSection

PublishedRecord = Mapping[str, str]
"""A row of published.csv, plus the key=value pairs in its column `setting`."""

_RUN_COUNTS = {"fairtag": 10, "nifa": 5}


@dataclass(frozen=True, kw_only=True)
class Paper:
    name: str
    title: str
    citation: str
    caveats: Sequence[str]
    spaces: Sequence[str]
    """The spaces that `ray-fair reproduce` runs."""
    dataset_table: ReportTable
    tables: Sequence[TableSpec]
    figures: Sequence[FigureSpec]
    claims: Sequence[ClaimSpec]

    @property
    def studied_keys(self) -> set[str]:
        """The parameters that a table, figure or claim varies."""
        specs = (*self.tables, *self.figures, *self.claims)
        return {key for spec in specs for keys in spec.filters for key in keys if "." in key}


class CellLocation(NamedTuple):
    """The row, the runs and the metric that correspond to a published value."""

    dataset: str
    labels: Mapping[str, str]
    run_filter: RunFilter
    metric: str
    incomparable_reason: str = ""


@cache
def load_published_records(paper: str) -> list[PublishedRecord]:
    """Return the rows of published.csv for `paper`, except the printed differences."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        return [
            row | dict(pair.split("=") for pair in row["setting"].split(";") if pair)
            for row in csv.DictReader(file)
            if row["paper"] == paper and row["source"] != "difference"
        ]


def build_published_table(
    paper: str,
    locate_cell: Callable[[PublishedRecord], CellLocation],
    number: int,
    title: str,
    space: str,
    source: str | None = None,
    **options: Any,
) -> TableSpec:
    """Return the specification of a published table. Labels shared by all rows are omitted.

    Args:
        paper: A value of published.csv's column `paper`.
        locate_cell: Maps a published value to its row, runs and metric.
        number: The table's number in the paper.
        title: The table's title in the report.
        space: The shipped space that computes the table's runs.
        source: A value of the column `source`. By default, that of the table's first record.
        **options: Further fields of `TableSpec`.
    """
    records = [record for record in load_published_records(paper) if record["table"] == str(number)]
    cells = [
        (record, locate_cell(record))
        for record in records
        if record["source"] == (source or records[0]["source"])
    ]
    headings = dict.fromkeys(name for _, location in cells for name in location.labels)
    varying_headings = [
        heading
        for heading in headings
        if len({location.labels.get(heading) for _, location in cells}) > 1
    ]
    rows: dict[tuple[str, ...], tuple[RunFilter, dict[str, str], dict[Any, PublishedValue]]] = {}
    for record, location in cells:
        labels = tuple(location.labels.get(heading, "") for heading in varying_headings)
        _, metrics, published = rows.setdefault(labels, (location.run_filter, {}, {}))
        column = get_heading(record["metric"])
        metrics[column] = location.metric
        published[location.dataset, column] = _parse_value(
            _find_most_complete_record(record), location.incomparable_reason
        )
    first_labels = [labels[0] for labels in rows]
    ordered_labels = sorted(rows, key=lambda labels: first_labels.index(labels[0]))
    return TableSpec(
        name=f"Table {number}",
        title=title,
        space=space,
        datasets=list(dict.fromkeys(location.dataset for _, location in cells)),
        label_headings=varying_headings,
        rows=[RowSpec(labels, *rows[labels]) for labels in ordered_labels],
        **options,
    )


def _get_result_key(record: PublishedRecord) -> tuple[str, ...]:
    return tuple(record[k] for k in ("source", "dataset", "model", "method", "setting", "metric"))


@cache
def _index_records_with_std(paper: str) -> dict[tuple[str, ...], PublishedRecord]:
    return {
        _get_result_key(record): record
        for record in reversed(load_published_records(paper))
        if record["std"]
    }


def _find_most_complete_record(record: PublishedRecord) -> PublishedRecord:
    """Return `record`, or another table's record of its result that adds a standard deviation."""
    other = _index_records_with_std(record["paper"]).get(_get_result_key(record))
    if other and not record["std"] and record["mean"] in ("", other["mean"]):
        return record if record["note"].startswith("suspect") and not other["note"] else other
    return record


def _parse_value(record: PublishedRecord, incomparable_reason: str) -> PublishedValue:
    mean, std = record["mean"], record["std"]
    placeholder = "illegible" if record["note"].startswith("lost") else "not reported"
    return PublishedValue(
        mean=float(mean) if mean else None,
        std=float(std) if std else None,
        text=f"{mean} ± {std}" if std else mean or placeholder,
        run_count=_RUN_COUNTS[record["paper"]],
        note=record["note"],
        incomparable_reason=incomparable_reason,
    )


def build_dataset_table(paper: str, number: int) -> ReportTable:
    """Return table `number` of `paper`, with the actual and the published dataset counts."""
    rows: dict[str, dict[str, TableCell]] = {}
    for record in load_published_records(paper):
        if record["table"] == str(number):
            dataset, name, note = record["dataset"], record["metric"], record["note"]
            count = getattr(get_expected_stats(dataset), name.removesuffix("_nodes"))
            published = f"{int(record['mean']):,}{'†' if note else ''}"
            rows.setdefault(dataset, {})[name] = TableCell(f"{count:,}", published, tooltip=note)
    headings = [name.replace("_", " ").capitalize() for name in next(iter(rows.values()))]
    cells = [[TableCell(get_display_name(dataset)), *row.values()] for dataset, row in rows.items()]
    return ReportTable(
        name=f"Table {number}",
        title="Datasets",
        header=["Dataset", *headings],
        label_column_count=1,
        sections=[TableSection(rows=cells)],
        notes=[
            "The counts that ray_fair checks a dataset's files against whenever it reads them, "
            "with each undirected edge counted once.",
            PUBLISHED_NOTE,
        ],
    )


def get_test_columns(*metrics: str) -> dict[str, str]:
    """Return `RowSpec.metrics` for the test values of `metrics`."""
    return {get_heading(metric): f"test_{metric}" for metric in metrics}
