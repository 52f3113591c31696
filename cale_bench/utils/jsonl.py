"""Reads and appends to JSON Lines files. An interrupted append may leave a partial last line."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import add_path_to_os_errors
from cale_bench.utils.locking import check_locks

SEQUENTIAL_BUFFER_BYTES = 2**20
RANDOM_ACCESS_BUFFER_BYTES = 2**13
ERROR_EXCERPT_BYTES = 12


def format_json_line(record: object) -> str:
    """Return `record` as one line of ASCII, so that no reader splits it at a Unicode line separator."""
    return json.dumps(record) + "\n"


def append_record(path: Path, record: object) -> None:
    """Append `record` and close the file, because a grid may have more cells than the open-file limit."""
    with add_path_to_os_errors(path), path.open("a", encoding="utf-8", newline="") as file:
        check_locks()  # after open(), so that a late write cannot reach a new lock holder's replacement file
        file.write(format_json_line(record))


def read_records(path: Path) -> Iterator[Any]:
    return (record for _, record in read_records_with_offsets(path))


def read_records_with_offsets(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield (byte offset, record) for each line that ends in a newline, or nothing if `path` is missing."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb", buffering=SEQUENTIAL_BUFFER_BYTES) as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n"):
                    yield offset, orjson.loads(line)
            except orjson.JSONDecodeError as error:
                excerpt = line[error.pos : error.pos + ERROR_EXCERPT_BYTES].decode(errors="replace")
                raise BenchError(
                    f"line {line_number} of {path} is damaged at {excerpt!r}. Delete that line and run again."
                ) from error
            offset += len(line)


def read_records_at_offsets(path: Path, offsets: Iterable[int]) -> Iterator[Any]:
    with path.open("rb", buffering=RANDOM_ACCESS_BUFFER_BYTES) as file:
        for offset in offsets:
            file.seek(offset)
            yield orjson.loads(file.readline())


def truncate_partial_line(path: Path) -> None:
    """Remove the last line of `path` if it does not end in a newline."""
    size = path.stat().st_size if path.exists() else 0
    if size == 0:
        return
    with path.open("rb") as file:
        file.seek(size - 1)
        if file.read() == b"\n":
            return
        file.seek(0)
        complete_size = sum(len(line) for line in file if line.endswith(b"\n"))
        check_locks()
        os.truncate(path, complete_size)
