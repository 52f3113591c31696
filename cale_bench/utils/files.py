"""Atomic file writes, JSON reads and the location of the cache directory."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from cale_bench.utils.errors import BenchError
from cale_bench.utils.locking import check_locks

TEMP_SUFFIX = ".draft"


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cale-bench")


@contextmanager
def add_path_to_os_errors(path: Path) -> Iterator[None]:
    """Set the `filename` of an OSError that has none to `path`. A failed `write()` names no file or disk."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            error.filename = str(path)
        raise


def write_atomically(path: Path, content: str | bytes | Iterable[str]) -> None:
    """Write `content` to a temporary file, and rename that file to `path`.

    An iterable is streamed, so it need not fit in memory, and it may read from the file that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A process id is not unique among hosts that share a file system.
    temp_path = path.with_name(f".{path.name}.{uuid4().hex}{TEMP_SUFFIX}")
    chunks = [content] if isinstance(content, str | bytes) else content
    try:
        with add_path_to_os_errors(path), temp_path.open("wb") as file:
            for chunk in chunks:
                file.write(chunk.encode() if isinstance(chunk, str) else chunk)
            file.flush()
            os.fsync(file.fileno())  # otherwise a power failure may persist the rename without the content
        # After a later takeover, the new lock holder deletes `temp_path`, so the rename fails.
        check_locks()
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def remove_temp_files(directory: Path, prefix: str = "") -> None:
    """Delete the temporary files that a killed process left in `directory` for names with `prefix`.

    The caller must hold the lock that writers of those files acquire.
    """
    for temp_path in directory.glob(f".{prefix}*{TEMP_SUFFIX}"):
        check_locks()
        temp_path.unlink()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} is damaged ({error}). Restore it, or move it away.") from error


def read_optional_json(path: Path | None) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if `path` is None."""
    return dict(read_json(path)) if path else {}
