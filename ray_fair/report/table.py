"""A formatted table, independent of the output format. `render` and the templates print it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ray_fair.report.statistics import NOT_COMPARABLE, NOT_RUN, SUSPECT
from ray_fair.report.templating import render_template

_SHORT_VERDICTS = {NOT_COMPARABLE: "n/c", SUSPECT: "suspect", NOT_RUN: ""}


@dataclass(frozen=True)
class TableCell:
    text: str = ""
    published: str = ""
    verdict: str = ""
    tooltip: str = ""
    url: str | None = None
    is_indirect: bool = False
    """Whether `verdict` is based on other data or settings than the paper's."""

    @property
    def short_verdict(self) -> str:
        return _SHORT_VERDICTS.get(self.verdict, self.verdict) if self.published else self.verdict


@dataclass(frozen=True, kw_only=True)
class TableSection:
    heading: str = ""
    rows: Sequence[Sequence[TableCell]]
    notes: Sequence[str] = ()
    verdict: str = ""
    is_indirect: bool = False
    """As in `TableCell`."""
    command: str = ""
    """The shell command that computes the missing runs."""


@dataclass(frozen=True, kw_only=True)
class ReportTable:
    name: str
    title: str
    header: Sequence[str]
    label_column_count: int
    """The number of leading columns that hold text, not numbers."""
    sections: Sequence[TableSection]
    notes: Sequence[str] = ()
    records: Sequence[dict[str, Any]] = field(default=(), repr=False)
    """The unformatted values, one dictionary per CSV row."""

    @property
    def rows(self) -> list[Sequence[TableCell]]:
        """The rows of all sections."""
        return [row for section in self.sections for row in section.rows]

    @property
    def frame(self) -> pd.DataFrame:
        """The contents of the table's CSV file."""
        if self.records:
            return pd.DataFrame(self.records)
        return pd.DataFrame([[cell.text for cell in row] for row in self.rows], columns=self.header)

    def _repr_html_(self) -> str:
        return render_template("fragment.html", table=self, figure=None)
