"""Renders tables as Markdown. The columns are aligned, so that the text is also readable in a terminal."""

import re
from collections.abc import Sequence

from cale_bench.report.formatted_table import SIGNIFICANCE_MARKER, FormattedTable, TableColumn, TableEntry

# An underscore inside a word is plain text in Markdown, so names such as cale_a need no backslash.
MARKUP_PATTERN = re.compile(r"[\\`*|<\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
MIN_COLUMN_WIDTH = 3


def escape_markdown(text: str) -> str:
    return MARKUP_PATTERN.sub(r"\\\g<0>", " ".join(text.split()))


def render_markdown(tables: Sequence[FormattedTable]) -> str:
    return "\n".join(map(_render_table, tables))


def _render_table(table: FormattedTable) -> str:
    columns = table.columns
    header = [escape_markdown(f"{column.group} {column.label}") for column in columns]
    body = []
    for section in table.sections:
        if section.heading:
            body.append([f"*{escape_markdown(section.heading)}*"] + [""] * (len(columns) - 1))
        for row in section.rows:
            body.append([_render_entry(entry, column) for entry, column in zip(row, columns, strict=True)])
    widths = [max(MIN_COLUMN_WIDTH, *map(len, texts)) for texts in zip(header, *body, strict=True)]
    separator = [
        "-" * (width - 1) + (":" if column.is_numeric else "-")
        for column, width in zip(columns, widths, strict=True)
    ]
    lines = [_render_row(texts, columns, widths) for texts in [header, separator, *body]]
    notes = [f"- {escape_markdown(note)}" for note in table.notes]
    return "\n".join([f"## {escape_markdown(table.title)}", "", *lines, "", *notes, ""])


def _render_row(texts: list[str], columns: list[TableColumn], widths: list[int]) -> str:
    padded_texts = [
        text.rjust(width) if column.is_numeric else text.ljust(width)
        for text, column, width in zip(texts, columns, widths, strict=True)
    ]
    return f"| {' | '.join(padded_texts)} |"


def _render_entry(entry: TableEntry, column: TableColumn) -> str:
    # A numeric column contains no user text, and its intervals are more readable without backslashes.
    text = entry.text if column.is_numeric else escape_markdown(entry.text)
    if entry.is_best:
        text = f"**{text}**"
    if entry.is_significant:
        text += SIGNIFICANCE_MARKER
    if entry.annotation:
        text += f" ({escape_markdown(entry.annotation)})"
    return text
