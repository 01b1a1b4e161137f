"""The contents of a report. The HTML page and the notebooks both use these classes."""

import pkgutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from ray_fair.core.errors import InputError, suggest_name
from ray_fair.core.paths import PathArgument, Paths, get_absolute_path
from ray_fair.report.analysis import cells, claims, snapshot
from ray_fair.report.analysis.matching import ConfigurationIndex
from ray_fair.report.analysis.samples import SeedSample, group_samples
from ray_fair.report.papers.paper import Paper
from ray_fair.report.render.figure import ReportFigure
from ray_fair.report.render.paper_figures import build_figure
from ray_fair.report.statistics import CLAIM_RULE, NOT_RUN
from ray_fair.report.sweeps import SweepReport
from ray_fair.report.table import ReportTable, TableCell, TableSection
from ray_fair.spaces.space import get_space_name

PAPERS: dict[str, Paper] = {
    name: pkgutil.resolve_name(f"ray_fair.report.papers.{name}:PAPER")
    for name in ("nifa", "fairtag")
}
_LOCAL_UI_URL = "http://127.0.0.1:5000"


class PaperReport:
    """One paper's tables, figures and claims, computed from runs and keyed by name (`Table 4`)."""

    def __init__(self, paper: Paper, samples: Sequence[SeedSample], ui_url: str | None) -> None:
        self.paper, self._ui_url = paper, ui_url
        self.index = ConfigurationIndex(samples, paper.studied_keys)

    @cached_property
    def tables(self) -> dict[str, ReportTable]:
        tables = [
            cells.format_table(spec, cells.compute_sections(spec, self.index), self._ui_url)
            for spec in self.paper.tables
        ]
        sorted_tables = sorted(
            [self.paper.dataset_table, *tables], key=lambda table: int(table.name.split()[1])
        )
        return {table.name: table for table in sorted_tables}

    @cached_property
    def figures(self) -> dict[str, ReportFigure]:
        return {
            spec.name: build_figure(spec, self.index, self._ui_url) for spec in self.paper.figures
        }

    @cached_property
    def claims(self) -> dict[str, ReportTable]:
        return {spec.name: claims.build_claim_table(spec, self.index) for spec in self.paper.claims}

    @cached_property
    def verdicts(self) -> ReportTable:
        """Each claim's verdict on each dataset, including those on which it was not run."""
        rows = [row for table in self.claims.values() for row in _build_verdict_rows(table)]
        return ReportTable(
            name="Claims",
            title="Verdicts",
            header=("Claim", "", "Tested on", "Verdict"),
            label_column_count=4,
            sections=[TableSection(rows=rows)],
            notes=[CLAIM_RULE],
            records=[
                {
                    "claim": claim.name,
                    "title": claim.title,
                    "scope": section.heading,
                    "verdict": section.verdict,
                }
                for claim in self.claims.values()
                for section in claim.sections
            ],
        )


def _build_verdict_rows(claim: ReportTable) -> list[list[TableCell]]:
    scoped_verdicts = [
        (section.heading, TableCell(verdict=section.verdict, is_indirect=section.is_indirect))
        for section in claim.sections
        if section.verdict != NOT_RUN
    ]
    if missing_datasets := [
        section.heading.partition(",")[0]
        for section in claim.sections
        if section.verdict == NOT_RUN
    ]:
        scope = f"{', '.join(missing_datasets)}, with the paper's settings"
        scoped_verdicts.append((scope, TableCell(verdict=NOT_RUN)))
    rows = [
        [TableCell(), TableCell(), TableCell(scope), verdict] for scope, verdict in scoped_verdicts
    ]
    rows[0][:2] = TableCell(claim.name), TableCell(claim.title)
    return rows


class Report:
    """The tables, figures and verdicts of a set of runs. Create one with `Report.load`.

    Args:
        runs: One row per distinct run, with the columns `settings` and `spaces`.
        spaces: The spaces that were requested by name.
        ui: The URL of the MLflow UI that has the runs.
    """

    def __init__(
        self, runs: pd.DataFrame, spaces: Sequence[str] = (), ui: str | None = None
    ) -> None:
        self.runs, self.ui, self._requested_spaces = runs, ui, list(spaces)
        self._space_names = _explode_spaces(runs)
        self.spaces: list[str] = sorted(self._space_names.unique())
        self._samples = group_samples(runs)

    @classmethod
    def load(
        cls,
        *spaces: str,
        file: PathArgument | list[str | Path] = None,
        home: PathArgument = None,
        tracking_uri: str | None = None,
        ui: str | None = None,
    ) -> Self:
        """Load recorded runs.

        Args:
            *spaces: Names or paths of spaces. By default, all recorded spaces.
            file: One or several files written by `save`, to read instead of MLflow.
            home: The home directory, as `--home`.
            tracking_uri: MLflow's tracking URI, as `--tracking-uri`.
            ui: The URL of the MLflow UI that rows link to.

        Raises:
            InputError: A space has no runs, or a file cannot be read.
        """
        if file:
            names = list(dict.fromkeys(get_space_name(str(space)) for space in spaces))
            files = [
                get_absolute_path(path) for path in (file if isinstance(file, list) else [file])
            ]
            runs, ui = snapshot.load_snapshot(files), None
            space_names = _explode_spaces(runs)
            for name in set(names) - set(space_names):
                source, hint = (
                    " with ".join(map(str, files)),
                    suggest_name(name, space_names.unique()),
                )
                raise InputError(f"{source} has no runs of {name}. {hint}")
            runs = runs.loc[space_names[space_names.isin(names)].index.unique()] if names else runs
        else:
            from ray_fair.tracking.distinct import read_distinct_runs

            paths = Paths.resolve(home, tracking_uri=tracking_uri)
            default_url = (
                paths.redacted_tracking_uri
                if paths.tracking_uri.startswith("http")
                else _LOCAL_UI_URL
            )
            runs = read_distinct_runs(paths, [str(space) for space in spaces])
            names, ui = runs.attrs["spaces"], (ui or default_url).rstrip("/")
        return cls(runs.reset_index(drop=True), names, ui)

    def save(self, file: str | Path) -> None:
        """Write the runs, with the metrics that a report reads, to the CSV file `file`."""
        specs = [spec for paper in PAPERS.values() for spec in (*paper.tables, *paper.figures)]
        metrics = {metric for spec in specs for row in spec.rows for metric in row.metrics.values()}
        comparisons = [
            comparison
            for paper in PAPERS.values()
            for claim in paper.claims
            for comparison in claim.comparisons
        ]
        metrics |= {metric for comparison in comparisons for _, metric in comparison.arms}
        snapshot.save_snapshot(self.runs, metrics, get_absolute_path(file))

    def study(self, paper: str) -> PaperReport:
        """Return the report on `paper`, `nifa` or `fairtag`. Other names raise `InputError`."""
        if paper not in PAPERS:
            raise InputError(f"There is no paper {paper}. {suggest_name(paper, PAPERS)}")
        return PaperReport(PAPERS[paper], self._samples, self.ui)

    def sweeps(self, space: str) -> list[SweepReport]:
        """Return one report per task that has current runs in `space`.

        Raises:
            InputError: `space` has no recorded runs.
        """
        if space not in self.spaces:
            raise InputError(f"There are no runs of {space}. {suggest_name(space, self.spaces)}")
        runs = self._get_space_runs(space)
        runs = runs[~runs["replaced"]]
        tasks = runs.groupby(runs["settings"].str.contains('"model":', regex=False), sort=False)
        suffixes = {True: " (nodes)", False: " (links)"} if len(tasks) > 1 else {}
        return [
            SweepReport(space + suffixes.get(is_node_task, ""), task_runs, self.ui)
            for is_node_task, task_runs in tasks
        ]

    @property
    def displayed_papers(self) -> list[str]:
        """The papers that a requested space belongs to, or all if no space was requested."""
        requested = set(self._requested_spaces)
        return [
            name for name, paper in PAPERS.items() if not requested or requested & set(paper.spaces)
        ]

    @property
    def displayed_spaces(self) -> list[str]:
        """The requested spaces, or else those that belong to no paper."""
        if self._requested_spaces:
            return [space for space in self.spaces if space in self._requested_spaces]
        paper_spaces = {space for paper in PAPERS.values() for space in paper.spaces}
        return [space for space in self.spaces if space not in paper_spaces]

    @cached_property
    def inventory(self) -> ReportTable:
        """The run counts of each space."""
        rows = []
        for space in [*(self.displayed_spaces if self._requested_spaces else self.spaces), None]:
            runs = self._get_space_runs(space) if space else self.runs
            counts = [
                runs["configuration"].nunique(),
                len(runs),
                (runs["status"] == "failed").sum(),
            ]
            counts += [runs["collapsed"].sum(), runs["replaced"].sum()]
            rows.append([TableCell(space or "All"), *(TableCell(f"{count:,}") for count in counts)])
        return ReportTable(
            name="Runs",
            title="What was run",
            header=("Space", "Configurations", "Runs", "Failed", "Collapsed", "Outdated"),
            label_column_count=1,
            sections=[TableSection(rows=rows)],
            notes=[
                "A run that is in several spaces counts once in the last row, and once in any "
                "mean. A collapsed run is no better than a constant predictor on validation. An "
                "outdated run used an older version of the data or a method, and is in no table.",
                "Estimated emissions, shared stages included: "
                f"{self.runs['co2e_grams'].sum():,.1f} g CO2e.",
            ],
        )

    def _get_space_runs(self, space: str) -> pd.DataFrame:
        return self.runs.loc[self._space_names.index[self._space_names == space]]


def _explode_spaces(runs: pd.DataFrame) -> pd.Series:
    """Return one space name per (run, space) pair, indexed like `runs`."""
    return runs["spaces"].str.split("/").explode()
