"""Reads a user's table as numbered records, and keeps every value as the text that was typed.

data/file_formats.py and data/delimited_text.py parse the formats. This module finds the header, normalizes
the column names and validates the layout.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from cale_bench.tasks.data.delimited_text import StrayQuoteError, split_rows
from cale_bench.tasks.data.file_formats import (
    JSONSyntaxError,
    parse_json_document,
    parse_jsonl,
    read_parquet_table,
    read_text,
)
from cale_bench.tasks.user.float_columns import convert_arrow_column, parse_float_columns
from cale_bench.tasks.user.value_parsing import (
    NumberText,
    UnreadableValue,
    is_blank,
    parse_json,
    read_displayed_value,
)
from cale_bench.utils.errors import BenchError, summarize_error

HEADER_SEARCH_ROWS = 20
DELIMITERS = ",;\t|"
JSONL_PREFIX = re.compile(r"\s*\{.*\}[^\S\n]*\n\s*\{")  # a complete object on one line, then another object

# The row number that the user's editor shows, and the row's values by column name.
type NumberedRecord = tuple[int, dict[str, Any]]


def normalize_column_name(header: object) -> str:
    """Return `header` in lower case, with one space for each run of underscores and whitespace."""
    return _normalize_header(str(header))


@lru_cache(maxsize=4096)  # each row repeats the headers
def _normalize_header(header: str) -> str:
    return " ".join(header.replace("_", " ").casefold().split())


def build_record(cells: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return a record from (header, value) pairs. It is empty if every value that has a header is blank."""
    record: dict[str, Any] = {}
    for header, value in cells:
        if is_blank(header):
            continue
        name = normalize_column_name(header)
        if name in record and not (is_blank(value) and is_blank(record[name])):
            record[name] = UnreadableValue("is in two columns of that name. Rename one.")
        else:
            record[name] = value
    return {} if all(map(is_blank, record.values())) else record


def read_table(path: Path, key_column: str) -> list[NumberedRecord]:
    """Return the non-blank rows of `path`.

    In a CSV, TSV or XLSX file, the header is the row with the most cells among those that name `key_column`.
    """
    if not path.is_file():
        raise BenchError(f"there is no file {path}. Check the path given as dataset=.")
    read_records = READERS_BY_SUFFIX.get(path.suffix.lower())
    if read_records is None:
        raise BenchError(f"{path} has an unsupported file type. Save it as {', '.join(READERS_BY_SUFFIX)}.")
    if not path.stat().st_size:
        return []
    try:
        return [(row_number, record) for row_number, record in read_records(path, key_column) if record]
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise BenchError(
            f"{path}, line {line_number}: it is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8)."
        ) from error
    except JSONSyntaxError as error:
        raise BenchError(
            f"could not read {path}: {error} Write one object per line, or one list of objects."
        ) from error
    except StrayQuoteError as error:
        raise BenchError(f"could not read {path}: {error}") from error
    except (ValueError, KeyError, BadZipFile, ParseError) as error:
        raise BenchError(f"could not read {path}: {summarize_error(error)}") from error


def _find_header[Layout](
    rows_by_layout: Mapping[Layout, Iterable[Sequence[Any]]], key_column: str
) -> tuple[Layout, int]:
    """Return the one layout, a delimiter or a worksheet, that has a header, and the header's row index."""
    header_indices = {}
    for layout, rows in rows_by_layout.items():
        cell_counts = {
            index: sum(not is_blank(cell) for cell in row)
            for index, row in enumerate(islice(rows, HEADER_SEARCH_ROWS))
            if key_column in map(normalize_column_name, row)
        }
        if max(cell_counts.values(), default=0) > 1:
            # A title that contains a comma may name the column too, so the widest row is the header.
            header_indices[layout] = max(cell_counts, key=cell_counts.__getitem__)
    if not header_indices:
        raise ValueError(
            f"no header has {key_column!r} and an answer column. "
            "Name the question column with dataset.columns.question=NAME."
        )
    if len(header_indices) > 1:
        raise ValueError(
            f"several sheets or delimiters give a column {key_column!r}. Keep one table in the file."
        )
    return header_indices.popitem()


def _iterate_body_records(
    rows: Iterable[Sequence[Any]], header_index: int, width: int
) -> Iterator[NumberedRecord]:
    """Yield a record for each row after the first, which is the header and has `width` cells."""
    header, *body = rows
    for row_number, row in enumerate(body, header_index + 2):
        if not all(map(is_blank, row[width:])):
            raise ValueError(
                f"row {row_number} has more cells than the header. Quote text that contains the delimiter."
            )
        if row[:width] != header[:width]:  # concatenated exports repeat the header
            yield row_number, build_record(zip(header[:width], row[:width], strict=True))


def _convert_float_columns(records: Iterable[NumberedRecord], text_type: type[str]) -> list[NumberedRecord]:
    numbered_records = list(records)
    parse_float_columns([record for _, record in numbered_records if record], text_type)
    return numbered_records


def _read_delimited_records(path: Path, key_column: str) -> Iterable[NumberedRecord]:
    text = read_text(path)
    # A title need not be valid CSV, so the candidates for the header are split without parsing quotes.
    first_lines = text.split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]
    rows_by_delimiter = {
        delimiter: [[cell.strip(' "') for cell in line.split(delimiter)] for line in first_lines]
        for delimiter in DELIMITERS
    }
    delimiter, header_index = _find_header(rows_by_delimiter, key_column)
    header, *body = split_rows(text, delimiter, header_index, str(path))
    width = max((number for number, name in enumerate(header, 1) if not is_blank(name)), default=0)
    padded_rows = [row + [""] * (width - len(row)) for row in (header, *body)]
    return _convert_float_columns(_iterate_body_records(padded_rows, header_index, width), str)


def _read_xlsx_records(path: Path, key_column: str) -> Iterable[NumberedRecord]:
    """Read with openpyxl. pandas ignores number formats and merged cells, so it would read 007 as 7."""
    from openpyxl import load_workbook

    rows_by_worksheet = {
        worksheet: worksheet.iter_rows(values_only=True)
        for worksheet in load_workbook(path, data_only=True).worksheets
        if worksheet.sheet_state == "visible"
    }
    worksheet, header_index = _find_header(rows_by_worksheet, key_column)
    rows = [list(map(read_displayed_value, row)) for row in worksheet.iter_rows()]
    _mark_unevaluated_formulas(rows, worksheet, formula_worksheet=load_workbook(path)[worksheet.title])
    _fill_merged_cells(rows, worksheet, header_index)
    return _iterate_body_records(rows[header_index:], header_index, worksheet.max_column)


def _mark_unevaluated_formulas(rows: list[list[Any]], worksheet: Any, formula_worksheet: Any) -> None:
    """Put UnreadableValue in `rows` for each formula that has no stored result, as when a script wrote it.

    `worksheet` has the stored results, and `formula_worksheet` has the formulas of the same cells.
    """
    for formula_cell in chain.from_iterable(formula_worksheet.iter_rows()):
        if formula_cell.data_type != "f":
            continue
        result_cell = worksheet[formula_cell.coordinate]
        if result_cell.value is None and result_cell.data_type == "n":  # an empty string has the type "str"
            rows[result_cell.row - 1][result_cell.column - 1] = UnreadableValue(
                "is a formula with no stored result. Open the file in a spreadsheet program and save it."
            )


def _fill_merged_cells(rows: list[list[Any]], worksheet: Any, header_index: int) -> None:
    """Copy the value of each merged range below the header to all its rows, such as a shared passage."""
    for merged_range in worksheet.merged_cells.ranges:
        first_row_index = merged_range.min_row - 1
        column_index = merged_range.min_col - 1
        if first_row_index > header_index:
            for row in rows[first_row_index : merged_range.max_row]:
                row[column_index] = rows[first_row_index][column_index]


def _read_json_records(path: Path, key_column: str) -> Iterable[NumberedRecord]:
    """Read JSON or JSONL, chosen by content, because users save either under either suffix.

    Numbers keep their digits. pandas and pyarrow would read 1.10 as 1.1.
    """
    text = read_text(path)
    if not text.strip() or JSONL_PREFIX.match(text):
        items = parse_jsonl(text, parse_json)
    else:
        items = enumerate(_extract_json_rows(parse_json_document(text, parse_json), key_column), 1)
    return _convert_float_columns(_convert_json_objects(items), NumberText)


def _extract_json_rows(document: Any, key_column: str) -> list[Any]:
    """Return the rows of a list, an object with one list of rows, pandas' object of columns, or one row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    questions = build_record(document.items()).get(key_column)
    if isinstance(questions, dict) and all(isinstance(value, dict) for value in document.values()):
        return [{name: column.get(index) for name, column in document.items()} for index in questions]
    row_lists = [
        value
        for value in document.values()
        if isinstance(value, list) and all(isinstance(row, dict) for row in value)
    ]
    return row_lists[0] if questions is None and len(row_lists) == 1 else [document]


def _convert_json_objects(items: Iterable[tuple[int, Any]]) -> Iterator[NumberedRecord]:
    for row_number, item in items:
        if not isinstance(item, dict):
            raise ValueError(
                f"row {row_number} is not a JSON object. Each row needs a question and an answer."
            )
        yield row_number, build_record(item.items())


def _read_parquet_records(path: Path, key_column: str) -> Iterable[NumberedRecord]:
    table = read_parquet_table(path)
    rows = zip(*map(convert_arrow_column, table.columns), strict=True)
    return enumerate((build_record(zip(table.column_names, row, strict=True)) for row in rows), 1)


READERS_BY_SUFFIX: dict[str, Callable[[Path, str], Iterable[NumberedRecord]]] = {
    ".csv": _read_delimited_records,
    ".tsv": _read_delimited_records,
    ".xlsx": _read_xlsx_records,
    ".json": _read_json_records,
    ".jsonl": _read_json_records,
    ".parquet": _read_parquet_records,
}
