"""Splits CSV or TSV text into rows, and reports a stray quote that may merge them."""

import csv
import io
import logging
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


class StrayQuoteError(ValueError):
    """Its message is written for the user, and must be shown in full."""


@dataclass
class QuotedParseResult:
    """The result of reading quotes as CSV syntax. Each line number is that of a row's first line."""

    rows: list[list[str]] = field(default_factory=list)
    merged_line_number: int | None = None  # the first row in which quotes enclose a line break or a tab
    ambiguous_line_number: int | None = None  # the first multi-line row whose lines could each be a row
    error_line_number: int | None = None  # the row with invalid quoting, at which parsing stopped
    error_message: str | None = None


def split_rows(text: str, delimiter: str, header_index: int, path: str) -> list[list[str]]:
    """Return the cells of the header, which is on the 0-based line `header_index`, and of each later row.

    A file in which every line has the header's width may have been written without quoting. That is common
    for TSV, so its quotes are text unless each pair encloses one cell on one line. In CSV they are syntax.
    Log a warning where the other interpretation is possible, and raise ValueError for invalid quoting.
    """
    lines = io.StringIO(text).readlines()[header_index:]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    result = _parse_quoted_rows(lines, delimiter, header_index)
    line_number = result.error_line_number or result.merged_line_number
    if line_number and delimiter == "\t" and _is_unquoted_tsv(lines):
        logger.warning(
            f"{path}: quotes are read as text, because line {line_number} has an unpaired or misplaced "
            "quote and every line has the header's cell count. If cells are quoted, save the table as JSONL."
        )
        return [line.removesuffix("\n").split("\t") for line in lines]
    if result.error_line_number:
        raise StrayQuoteError(
            f"there is a stray quote in the row that starts on line {line_number} ({result.error_message}). "
            'Enclose that cell in quotes and double each quote inside it ("12"" disk"). '
            "If the quoting is correct, save the table as JSONL or XLSX."
        )
    if result.ambiguous_line_number:
        logger.warning(
            f"{path}: the lines of the row that starts on line {result.ambiguous_line_number} are read as "
            "one row with a quoted multi-line cell, although each could be a row. If they are separate rows, "
            'enclose each cell that has a quote in quotes, and double that quote ("12"" disk").'
        )
    return result.rows


def _parse_quoted_rows(lines: list[str], delimiter: str, header_index: int) -> QuotedParseResult:
    """Parse `lines`, which start at the 0-based line `header_index` of the file, up to the first error."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    result = QuotedParseResult()
    start = 0  # the index in `lines` of the current row's first line
    try:
        for cells in reader:
            row_lines = lines[start : reader.line_num]
            line_number = header_index + start + 1
            is_multiline = len(row_lines) > 1
            is_short = bool(result.rows) and len(cells) < len(result.rows[0])
            if is_multiline and is_short and _has_min_width(row_lines, delimiter, len(cells)):
                raise csv.Error(f"it ends on line {header_index + reader.line_num} with too few cells")
            is_merged = is_multiline or (is_short and "\t" in "".join(cells))
            if result.merged_line_number is None and is_merged:
                result.merged_line_number = line_number
            is_ambiguous = is_multiline and _has_width(row_lines, delimiter, len(cells))
            if result.ambiguous_line_number is None and is_ambiguous:
                result.ambiguous_line_number = line_number
            result.rows.append(cells)
            start = reader.line_num
    except csv.Error as error:
        result.error_line_number = header_index + start + 1
        result.error_message = str(error)
    return result


def _is_unquoted_tsv(lines: list[str]) -> bool:
    header = lines[0].split("\t")
    return not any(cell.startswith('"') for cell in header) and _has_width(lines, "\t", len(header))


def _has_width(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether each non-blank line has `width` cells, ignoring quotes and trailing empty cells."""
    rows = (line.split(delimiter) for line in lines if line.strip())
    return all(len(row) >= width and not "".join(row[width:]).strip() for row in rows)


def _has_min_width(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether each non-blank line has at least `width` cells if quotes are ignored."""
    return all(line.count(delimiter) + 1 >= width for line in lines if line.strip())
