"""The readers for text, JSON, JSONL, Parquet and Arrow files. delimited_text.py parses CSV and TSV.

Built-in datasets use them through sources.py. user/tabular.py adds the checks for a user's file.
"""

import gzip
import json
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

type JSONDecodeFunction = Callable[[str], Any]


class JSONSyntaxError(ValueError):
    """Invalid JSON. The message names the line of the file."""


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path` without a BOM. A `.gz` file is decompressed."""
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        return file.read()


def parse_json_document(
    text: str, decode: JSONDecodeFunction = json.loads, first_line_number: int = 1
) -> Any:
    """Return `decode(text)`. `first_line_number` is the line of the file on which `text` starts."""
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise JSONSyntaxError(f"line {line_number} is not valid JSON ({error.msg}).") from error


def parse_jsonl(text: str, decode: JSONDecodeFunction = json.loads) -> Iterator[tuple[int, Any]]:
    """Yield the 1-based line number and the decoded value of each non-blank line."""
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield line_number, parse_json_document(line, decode, line_number)


def read_parquet_table(path: Path) -> Any:
    """Return the Parquet file `path` as a `pyarrow.Table`."""
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(BytesIO(path.read_bytes())).read()


def read_arrow_table(path: Path) -> Any:
    """Return the Arrow IPC stream in `path`, as `datasets` saves it, as a `pyarrow.Table`."""
    import pyarrow

    return pyarrow.ipc.open_stream(path.read_bytes()).read_all()
