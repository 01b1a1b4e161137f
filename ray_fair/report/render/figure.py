"""The style, layout and file formats that all figures share."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ray_fair.report.table import ReportTable
from ray_fair.report.templating import render_template

# The Okabe-Ito palette, which is colorblind-safe.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_MARKERS = "osD^vPX<>"
_PANEL_INCHES = (3.5, 2.8)
_PNG_DPI, _DISPLAY_DPI = 150, 100
_STYLE: Any = {
    "font.size": 9,
    "figure.titlesize": 10,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "lines.markersize": 5,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "legend.fontsize": 8,
    # Dollar signs in users' names must not start math mode.
    "text.parse_math": False,
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class RenderedImage:
    png: bytes
    pdf: bytes
    display_width: int
    """In CSS pixels."""

    @property
    def data_uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode("ascii")


@dataclass(frozen=True)
class ReportFigure:
    table: ReportTable
    """The figure's name, title and notes, and the plotted values."""
    draw: Callable[[], Any] | None
    """Returns a Matplotlib figure. `draw` is None if there are no values to plot."""

    @cached_property
    def image(self) -> RenderedImage | None:
        if self.draw is None:
            return None
        import matplotlib

        png, pdf = io.BytesIO(), io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = self.draw()
            figure.savefig(png, format="png", dpi=_PNG_DPI)
            # Layout takes half of the time, so the PDF reuses the PNG's.
            figure.set_layout_engine("none")
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        width_pixels = round(figure.get_figwidth() * _DISPLAY_DPI)
        return RenderedImage(png.getvalue(), pdf.getvalue(), width_pixels)

    def _repr_html_(self) -> str:
        return render_template("fragment.html", table=self.table, figure=self)


def create_subfigures(
    subfigure_count: int, *, column_count: int, relative_width: float = 1
) -> tuple[Any, list[Any]]:
    """Return a Matplotlib figure and its subfigures.

    Args:
        subfigure_count: The number of subfigures.
        column_count: The maximum number of subfigures per row.
        relative_width: Each subfigure's width, as a multiple of the standard panel width.
    """
    from matplotlib.figure import Figure

    column_count = min(column_count, subfigure_count)
    row_count = math.ceil(subfigure_count / column_count)
    panels_per_row = relative_width * column_count
    width_inches = _PANEL_INCHES[0] * panels_per_row + (1.2 if panels_per_row < 3 else 0)
    figure = Figure(figsize=(width_inches, _PANEL_INCHES[1] * row_count), layout="constrained")
    subfigures = figure.subfigures(row_count, column_count, squeeze=False)
    return figure, list(subfigures.flat)[:subfigure_count]


def get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def get_marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def add_legend(axes: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend to the right of `axes`, so that it covers no data."""
    axes.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0.3)


def wrap_text(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)
