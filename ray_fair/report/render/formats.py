"""Renders a table as Markdown, LaTeX or CSV. All text is escaped."""

import re
from collections.abc import Iterator, Sequence

from pylatexenc import latexencode

from ray_fair.report.spreadsheet import escape_csv_formulas
from ray_fair.report.statistics import NOT_RUN
from ray_fair.report.table import ReportTable, TableCell, TableSection

# The macros of other characters need font encodings or packages that a document may not load.
_LATEX_SUPPORTED = re.compile(r"(?![«»ÐðÞþ])[ -~¡-ÿΑ-Ωα-ω−–—†≤≥]")
_LATEX_MACROS = {
    **{
        code: macro
        for code, macro in latexencode.get_builtin_uni2latex_dict().items()
        if _LATEX_SUPPORTED.match(chr(code))
    },
    # At the start of a row, LaTeX would parse these two as options of the preceding `\\`.
    **{ord(character): f"{{{character}}}" for character in "[*"},
    ord("|"): r"\textbar",
    0x7F: "(U+007F)",
}
_LATEX_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[
        latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _LATEX_MACROS)
    ],
    unknown_char_policy=lambda character: f"(U+{ord(character):04X})",
    unknown_char_warning=False,
)
_MAX_UNWRAPPED_LENGTH = 55


def to_csv(table: ReportTable) -> str:
    """Return `table.frame` as CSV, with spreadsheet formulas escaped."""
    return str(
        escape_csv_formulas(table.frame).to_csv(
            index=False, float_format="%.6g", lineterminator="\n"
        )
    )


def to_markdown(table: ReportTable) -> str:
    """Return one GitHub-flavored Markdown table per section."""

    def format_row(texts: Sequence[str]) -> str:
        return f"| {' | '.join(texts)} |"

    def format_cell(cell: TableCell) -> str:
        detail = _format_published_value(cell)
        text = f"{cell.text} ({detail})" if cell.text and detail else cell.text or detail
        return _escape_markdown(text)

    alignments = [
        "---" if index < table.label_column_count else "---:" for index in range(len(table.header))
    ]
    header = [format_row(list(map(_escape_markdown, table.header))), format_row(alignments)]
    blocks = [f"### {_escape_markdown(f'{table.name}: {table.title}')}"]
    blocks += map(_escape_markdown, table.notes)
    for section in table.sections:
        if section.heading:
            blocks.append(f"**{_escape_markdown(_format_heading(section))}**")
        if section.verdict != NOT_RUN:
            rows = [format_row(list(map(format_cell, row))) for row in section.rows]
            blocks.append("\n".join([*header, *rows]))
        blocks += map(_escape_markdown, section.notes)
        if section.command:
            blocks.append(f"To run what is missing:\n\n    {section.command}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_latex(table: ReportTable) -> str:
    """Return a `longtable` environment, which needs the packages booktabs and longtable."""
    return "\n".join(_generate_latex_lines(table)) + "\n"


def escape_latex(text: str) -> str:
    """Escape `text` for pdfLaTeX. An unsupported character is written as its code point."""
    return str(_LATEX_ENCODER.unicode_to_latex(" ".join(text.split()))).replace("--", "-{}-")


def build_latex_document(table_names: Sequence[str]) -> str:
    """Return a document that inputs the file of each of `table_names`."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[a4paper,landscape,margin=15mm]{geometry}",
        r"\usepackage{booktabs,longtable}",
        r"\begin{document}",
        r"\small",
        *(rf"\input{{{name}}}" for name in table_names),
        r"\end{document}",
    ]
    return "\n".join(lines) + "\n"


def _generate_latex_lines(table: ReportTable) -> Iterator[str]:
    column_count = len(table.header)

    def format_spanning_row(latex: str) -> str:
        # A zero-width box keeps a long note from widening the columns.
        box = rf"\makebox[0pt][l]{{\parbox[t]{{\ReportNotes}}{{\raggedright {latex}\strut}}}}"
        return rf"\multicolumn{{{column_count}}}{{l}}{{{box}}} \\"

    def format_notes(notes: Sequence[str]) -> list[str]:
        return [format_spanning_row(rf"\scriptsize {escape_latex(note)}") for note in notes if note]

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    columns = ["r"] * column_count
    for index in range(table.label_column_count):
        is_long = any(len(row[index].text) > _MAX_UNWRAPPED_LENGTH for row in table.rows)
        columns[index] = r"p{0.36\linewidth}" if is_long else "l"
    yield r"\providecommand{\ReportNotes}{0.6\linewidth}"
    yield rf"\begin{{longtable}}[l]{{{''.join(columns)}}}"
    yield format_spanning_row(rf"\textbf{{{escape_latex(f'{table.name}: {table.title}')}}}")
    yield from (r"\toprule", format_row(list(map(escape_latex, table.header))), r"\endhead")
    for section in table.sections:
        yield r"\midrule"
        if section.heading:
            yield format_spanning_row(rf"\textit{{{escape_latex(_format_heading(section))}}}")
        for row in section.rows if section.verdict != NOT_RUN else ():
            line = format_row([escape_latex(cell.text or cell.verdict) for cell in row])
            if any(cell.published for cell in row):
                # `\\*` forbids a page break before the line of published values.
                yield f"{line}*"
                texts = [escape_latex(_format_published_value(cell)) for cell in row]
                yield format_row([rf"{{\scriptsize {text}}}" for text in texts]) + "[2pt]"
            else:
                yield line
        yield from format_notes(section.notes)
    yield r"\bottomrule"
    yield from format_notes(table.notes)
    yield r"\end{longtable}"


def _format_heading(section: TableSection) -> str:
    return f"{section.heading}: {section.verdict}" if section.verdict else section.heading


def _format_published_value(cell: TableCell) -> str:
    return ", ".join(filter(None, [cell.published, cell.short_verdict]))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))
