"""Hash functions, and a disk cache for results that depend on the content of large files."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from cale_bench.utils.files import get_cache_directory, write_atomically

_encode_json = json.JSONEncoder(sort_keys=True).encode  # json.dumps would build one for each call


def compute_digest(*parts: object) -> str:
    """Return the first 20 hex digits of the SHA-256 of `parts`, encoded as JSON with sorted keys."""
    return hashlib.sha256(_encode_json(parts).encode()).hexdigest()[:20]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stat_files(paths: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    """Return the name, size and timestamps of each file. Writing to a file changes them."""
    signatures = []
    for path in paths:
        stat = path.stat()
        signatures.append((path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return signatures


def get_cache_path(label: str, paths: Sequence[Path]) -> Path:
    """Return the cache file of the result `label`. It changes with any size or timestamp of `paths`."""
    return get_cache_directory() / "digests" / compute_digest(label, stat_files(paths))


def compute_cached(label: str, paths: Sequence[Path], compute: Callable[[], str]) -> str:
    """Return `compute()`, which runs once for each version of `paths`."""
    cache_path = get_cache_path(label, paths)
    if not cache_path.exists():
        write_atomically(cache_path, compute())
    return cache_path.read_text()


def compute_cached_file_digest(path: Path) -> str:
    """Return `compute_file_digest(path)`, without reading the file again while it is unmodified."""
    return compute_cached(f"sha256 {path.resolve()}", [path], lambda: compute_file_digest(path))
