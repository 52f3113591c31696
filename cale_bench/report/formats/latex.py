"""Renders tables as LaTeX floats, for a document that loads booktabs and graphicx."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from cale_bench.report.formatted_table import SIGNIFICANCE_MARKER, FormattedTable, TableColumn, TableEntry

ESCAPE_TABLE = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # Braces prevent these from being parsed as an argument of a preceding \\, or from forming a ligature.
    | {character: f"{{{character}}}" for character in '[]*"'}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "`": r"\textasciigrave{}",
        SIGNIFICANCE_MARKER: r"$^\dagger$",
    }
)


def escape_latex(text: str) -> str:
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return printable_text.translate(ESCAPE_TABLE).replace("--", "-{}-{}")


def render_latex(tables: Sequence[FormattedTable]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for table in tables:
        lines += _render_table(table)
    return "\n".join(lines) + "\n"


def _render_table(table: FormattedTable) -> Iterator[str]:
    yield r"\begin{table*}[tp]"
    yield r"\centering\small"
    yield rf"\caption{{{escape_latex(table.title)}}}\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    alignments = "".join("r" if column.is_numeric else "l" for column in table.columns)
    yield rf"\begin{{tabular}}{{{alignments}}}"
    yield r"\toprule"
    if any(column.group for column in table.columns):
        yield from _render_column_groups(table.columns)
    yield _render_row([escape_latex(column.label) for column in table.columns])
    for section in table.sections:
        yield r"\midrule"
        if section.heading:
            heading = rf"\emph{{{escape_latex(section.heading)}}}"
            yield _render_row([rf"\multicolumn{{{len(table.columns)}}}{{l}}{{{heading}}}"])
        for row in section.rows:
            yield _render_row([_render_entry(entry) for entry in row])
    yield r"\bottomrule"
    yield r"\end{tabular}}"
    yield r"\par\smallskip\raggedright\footnotesize"
    yield from map(escape_latex, table.notes)
    yield r"\end{table*}"
    yield ""


def _render_column_groups(columns: Sequence[TableColumn]) -> Iterator[str]:
    """Yield the header row of group labels, and a line that underlines each nonempty label."""
    headings = []
    underlines = []
    first_column = 1
    for group, group_columns in groupby(columns, lambda column: column.group):
        column_count = len(list(group_columns))
        headings.append(rf"\multicolumn{{{column_count}}}{{c}}{{{escape_latex(group)}}}")
        if group:
            underlines.append(rf"\cmidrule(lr){{{first_column}-{first_column + column_count - 1}}}")
        first_column += column_count
    yield _render_row(headings)
    yield "".join(underlines)


def _render_row(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"


def _render_entry(entry: TableEntry) -> str:
    text = escape_latex(entry.text)
    if entry.is_best:
        text = rf"\textbf{{{text}}}"
    if entry.is_significant:
        text += rf"\rlap{{{escape_latex(SIGNIFICANCE_MARKER)}}}"  # zero width keeps the digits aligned
    if entry.annotation:
        text += rf"\enspace{{\scriptsize({escape_latex(entry.annotation)})}}"
    return text
