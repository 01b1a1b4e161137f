"""Writes a report: its HTML page, and separate files for each table and figure."""

import re
from dataclasses import dataclass
from pathlib import Path

from ray_fair.core.errors import InputError
from ray_fair.report.contents import Report
from ray_fair.report.render.figure import ReportFigure
from ray_fair.report.render.formats import build_latex_document, to_csv, to_latex, to_markdown
from ray_fair.report.render.html import render_page
from ray_fair.report.table import ReportTable

_INDEX_NAME = "index.html"
_GENERATOR_TAG = '<meta name="generator" content="ray_fair">'
_GENERATED_FILE_LINK = re.compile(r'href="((?:tables|figures)/[a-z0-9-]+\.[a-z]+)"')


@dataclass(frozen=True)
class PageItem:
    """A table or a figure on the page."""

    anchor: str
    table: ReportTable
    figure: ReportFigure | None
    files: dict[str, str]
    """Relative paths by suffix."""


def check_output_directory(directory: Path) -> None:
    """Raise `InputError` if `directory` is a file, or has an index.html that is not a report."""
    index_path = directory / _INDEX_NAME
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--out {directory} is a file. Specify a directory.")
    if index_path.exists() and _GENERATOR_TAG not in _read_index_page(index_path):
        raise _create_overwrite_error(index_path)


def write_report(report: Report, directory: Path) -> Path:
    """Replace any earlier report in `directory`, and return the path of index.html.

    Raises:
        InputError: A file that no report generated would be overwritten, or a write failed.
    """
    check_output_directory(directory)
    files, index_path = _render_files(report), directory / _INDEX_NAME
    try:
        earlier_paths = {_INDEX_NAME, *_GENERATED_FILE_LINK.findall(_read_index_page(index_path))}
        for path in files.keys() - earlier_paths:
            if (directory / path).exists():
                raise _create_overwrite_error(directory / path)
        for path in earlier_paths - files.keys():
            (directory / path).unlink(missing_ok=True)
        for path, content in files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                (directory / path).write_text(content, encoding="utf-8", newline="")
            else:
                (directory / path).write_bytes(content)
    except OSError as error:
        raise InputError(f"--out {directory} cannot be written: {error.strerror}.") from None
    return index_path


def _render_files(report: Report) -> dict[str, str | bytes]:
    """Return the contents of each file by relative path."""
    files: dict[str, str | bytes] = {}
    anchors: set[str] = set()

    def add_item(prefix: str, item: ReportTable | ReportFigure) -> PageItem:
        table, figure = (item.table, item) if isinstance(item, ReportFigure) else (item, None)
        anchor = re.sub("[^a-z0-9]+", "-", f"{prefix} {table.name}".lower())[:100].strip("-")
        while anchor in anchors:
            anchor += "-2"
        anchors.add(anchor)
        contents: dict[str, str | bytes]
        if figure:
            contents = {"png": figure.image.png, "pdf": figure.image.pdf} if figure.image else {}
            if contents and table.sections:
                contents["csv"] = to_csv(table)
        else:
            contents = {"md": to_markdown(table), "csv": to_csv(table), "tex": to_latex(table)}
        stem = f"{'figures' if figure else 'tables'}/{anchor}"
        files.update({f"{stem}.{suffix}": content for suffix, content in contents.items()})
        return PageItem(anchor, table, figure, {suffix: f"{stem}.{suffix}" for suffix in contents})

    inventory = add_item("", report.inventory)
    papers = [
        {
            "paper": study.paper,
            "verdicts": add_item(study.paper.name, study.verdicts),
            **{
                kind: [add_item(study.paper.name, item) for item in getattr(study, kind).values()]
                for kind in ("tables", "figures", "claims")
            },
        }
        for study in map(report.study, report.displayed_papers)
    ]
    sweeps = [
        (
            sweep.name,
            [add_item("space", item) for item in (sweep.pareto, sweep.effects, sweep.table)],
        )
        for space in report.displayed_spaces
        for sweep in report.sweeps(space)
    ]
    table_names = [Path(path).stem for path in files if path.endswith(".tex")]
    files["tables/all.tex"] = build_latex_document(table_names)
    page = render_page(inventory=inventory, papers=papers, sweeps=sweeps, ui=report.ui)
    # The index is written first, so that it lists every file of an interrupted report.
    return {_INDEX_NAME: page, **files}


def _create_overwrite_error(path: Path) -> InputError:
    return InputError(f"{path} is not from ray_fair, and would be lost. Specify another --out.")


def _read_index_page(path: Path) -> str:
    """Return the text of `path`, or "" if it is not a file. Only its ASCII characters are exact."""
    return path.read_text(encoding="latin-1") if path.is_file() else ""
