"""Reads the records of a built-in dataset from a file that has upstream's column names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cale_bench.tasks.data.file_formats import parse_jsonl, read_arrow_table, read_parquet_table, read_text
from cale_bench.utils.errors import BenchError, summarize_error

Record = dict[str, Any]


def get_local_split_path(data_dir: Path, directory_name: str, split: str) -> Path:
    return data_dir / directory_name / f"{split}.parquet"


def require_file(path: Path) -> Path:
    """Return `path`, or raise BenchError if it is not a file."""
    if not path.is_file():
        raise BenchError(f"{path} is missing. Correct data_dir, or unset it and CALE_BENCH_DATA to download.")
    return path


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert the errors that unexpected file content causes into a BenchError that names `path`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        cause = summarize_error(error)
        if isinstance(error, KeyError):
            cause = f"it has no {cause}"
        raise BenchError(
            f"could not read {path}: {cause}\nIt must be in upstream's format, with its columns, in UTF-8."
        ) from error


def read_columns(path: Path, columns: Sequence[str]) -> list[Record]:
    """Read `columns` of the Parquet file `path`."""
    with wrap_parse_errors(path):
        table = read_parquet_table(require_file(path))
        return list(table.select(list(columns)).to_pylist())


def read_dataset_records(path: Path) -> list[Record]:
    """Read all columns of a Parquet, Arrow, JSONL or gzipped JSONL file."""
    if path.suffix == ".parquet":
        return list(read_parquet_table(path).to_pylist())
    if path.suffix == ".arrow":
        return list(read_arrow_table(path).to_pylist())
    return [record for _, record in parse_jsonl(read_text(path))]
