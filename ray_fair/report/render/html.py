"""Renders the report as one self-contained HTML page."""

from collections import Counter
from typing import Any

from ray_fair.report import statistics
from ray_fair.report.table import ReportTable
from ray_fair.report.templating import render_template


def count_verdicts(table: ReportTable) -> dict[str, int]:
    """Count the cells that have a published value, by verdict."""
    counts = Counter(cell.verdict for row in table.rows for cell in row if cell.published)
    return {verdict: counts[verdict] for verdict in statistics.CELL_VERDICTS if counts[verdict]}


def render_page(**variables: Any) -> str:
    """Render `templates/page.html` with `variables`."""
    return render_template("page.html", count_verdicts=count_verdicts, **variables)
