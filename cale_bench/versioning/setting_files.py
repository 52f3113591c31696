"""The content of the files that a user's settings and constants name, fixed for one command."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path, PurePath
from time import perf_counter

from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import get_cache_directory
from cale_bench.utils.hashing import (
    compute_cached_file_digest,
    compute_digest,
    compute_file_digest,
    stat_files,
)
from cale_bench.versioning.sources import get_namespace, get_source, is_built_in, is_user_namespace
from cale_bench.versioning.syntax import IGNORE_ATTRIBUTE, list_output_names

SMALL_FILE_BYTES = 1 << 20  # reading such a file is faster than caching its digest
MAX_DIRECTORY_FILES = 100_000
CHECK_INTERVAL_FACTOR = 20  # checks during a run take at most about 1/20 of its time
OPT_OUT_HINT = 'declare the setting with field(metadata={"hash_content": False})'
PATH_FIELD = re.compile(r"(path|dir|directory|folder|root)s?$")
OUTPUT_NAME = re.compile(
    r"((\w+_)?logs?|out|output|save|dump|trace|debug)(_?(file|filename|path|dir|directory|folder|to))?"
    r"|(cache|tmp|temp)_(dir|directory|folder)",
    re.IGNORECASE,
)
LOG_SUFFIXES = ".log", ".out", ".err"
DATA_SUFFIXES = (
    ".pt",
    ".pth",
    ".npy",
    ".npz",
    ".safetensors",
    ".pkl",
    ".bin",
    ".json",
    ".jsonl",
    ".csv",
    ".txt",
)
FORMAT_FIELD = re.compile(r"(\{[^{}]*\}|%\d*[ds])+")


@dataclass(frozen=True)
class _Version:
    signature: object  # sizes and timestamps
    digest: str | None  # None if nothing readable is at the path


_versions: dict[Path, _Version] = {}  # of the current command
_previous_versions: dict[Path, _Version] = {}  # of earlier commands in this process
_matches: dict[str, list[Path]] = {}  # by glob pattern, for the current command
_output_directories: set[Path] = set()


def exclude_outputs(*directories: str) -> None:
    """Skip these directories, which a command writes to, inside a directory that a setting names."""
    _output_directories.update(Path(directory).expanduser().resolve() for directory in directories)


def get_file_digests(cls: type, settings: Mapping[str, object]) -> dict[str, str]:
    """Return a digest for each file or directory that the `settings` of a component of `cls` name."""
    digests = {}
    for name in _list_input_fields(cls):
        for text in _list_candidates(name, settings.get(name)):
            content_digest = _get_version(_expand_path(text)).digest
            if content_digest is not None:
                digests[text] = content_digest
            elif paths := _find_files(text, ("", *DATA_SUFFIXES)):
                digests[text] = compute_digest([(path.name, _get_version(path).digest) for path in paths])
    return digests


def register_files(cls: type, settings: Mapping[str, object]) -> None:
    """Add the files that `settings` name to those of `verify_files` and `export_digests`."""
    get_file_digests(cls, settings)


def hash_constant(name: str, texts: list[str]) -> list[str]:
    """Return the digests of the regular files that `texts`, the strings in the global `name`, refer to."""
    texts = [text for text in texts if re.search(r"\.\w+$|/", text) and not OUTPUT_NAME.fullmatch(name)]
    return [str(_get_version(path).digest) for text in texts for path in _find_files(text, ("",))]


def has_relative_path(cls: type, settings: Mapping[str, object], directory: Path) -> bool:
    """Return whether one of `settings` is a relative path or pattern that matches a file in `directory`."""
    with chdir(directory):
        return any(
            os.path.lexists(text) or _find_files(text, ("", *DATA_SUFFIXES))
            for name in _list_input_fields(cls)
            for text in _list_candidates(name, settings.get(name))
            if not Path(text).is_absolute()
        )


@cache
def _list_input_fields(cls: type) -> list[str]:
    """Return the fields that may name an input file. Paths in built-in fields reach the key in other ways."""
    built_in_names = {
        name
        for base in cls.__mro__
        if is_built_in(base.__module__)
        for name in getattr(base, "__dataclass_fields__", ())
    }
    namespaces = [get_namespace(sys.modules.get(base.__module__)) for base in cls.__mro__]
    output_names = list_output_names(
        [get_source(namespace) for namespace in filter(is_user_namespace, namespaces)]
    )
    return [
        field.name
        for field in fields(cls)
        if field.name not in built_in_names
        and field.metadata.get(
            "hash_content", not (field.name in output_names or OUTPUT_NAME.fullmatch(field.name))
        )
        and not re.match(r"(typing\.)?Literal\[", str(field.type))
    ]


def _list_candidates(field_name: str, value: object) -> list[str]:
    """Return the strings in `value`. "." or "/" is punctuation, unless it is a Path or a field for paths."""
    is_path = isinstance(value, os.PathLike) or PATH_FIELD.search(field_name)
    return [text for text in list_strings(value) if re.search(r"\w", text) or (text and is_path)]


def list_strings(value: object, depth: int = 4) -> list[str]:
    """Return the strings and paths in `value`, and in its containers down to `depth`."""
    if isinstance(value, str | PurePath):
        return [str(value)]
    if isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in list_strings(item, depth - 1)]
    return []


def _expand_path(text: str) -> Path:
    return Path(os.path.expanduser(os.path.expandvars(text))).absolute()  # noqa: PTH111 (it raises on "~text")


def _find_files(text: str, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the regular files that `text` matches with one of `suffixes`. A format field is a wildcard."""
    with suppress(ValueError):  # a null character
        pattern = FORMAT_FIELD.sub("*", os.path.expanduser(os.path.expandvars(text)))  # noqa: PTH111
        if re.search(r"\w", pattern) and "\n" not in pattern:  # a prompt such as "{question}" is no pattern
            patterns = [pattern + suffix for suffix in suffixes if re.search(r"\.\w+$|/", pattern + suffix)]
            directory = Path(glob.escape(str(Path.cwd())))
            return sorted({path for name in patterns for path in _match_pattern(str(directory / name))})
    return []


def _match_pattern(pattern: str) -> list[Path]:
    if pattern not in _matches:
        paths = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
        _matches[pattern] = [
            path
            for path in paths
            if path.is_file()
            and path.suffix not in LOG_SUFFIXES
            # Only the directories that a wildcard matched.
            and not any(
                _is_output_directory(parent) for parent in path.parents if not pattern.startswith(str(parent))
            )
        ]
    return _matches[pattern]


def _is_output_directory(path: Path) -> bool:
    """Return whether `path` is the cache, the results directory, or the store of any command."""
    directories = {*_output_directories, get_cache_directory().resolve(), Path("results").resolve()}
    return path.resolve() in directories or any(path.glob("*/*/*/samples.jsonl"))


def refresh_files() -> bool:
    """Start a new command, and return whether a file that an earlier command used has changed."""
    _previous_versions.update(_versions)
    _versions.clear()
    _matches.clear()
    stale_paths = [path for path, version in _previous_versions.items() if _is_stale(path, version)]
    return find_changed_file({path: _previous_versions.pop(path).digest for path in stale_paths}) is not None


def get_used_files() -> dict[Path, str]:
    """Return the digest of each file or directory in the current command's cache keys."""
    return {path: version.digest for path, version in _versions.items() if version.digest}


def find_changed_file(digests: Mapping[Path, str | None]) -> Path | None:
    """Return the first path whose content does not match its entry in `digests`, or None."""
    return next((path for path, expected in digests.items() if _read_version(path).digest != expected), None)


def export_digests() -> tuple[dict[Path, str | None], dict[str, list[Path]], set[Path]]:
    """Return this process's file state, as the arguments of `require_digests` in another process."""
    return {path: version.digest for path, version in _versions.items()}, _matches, _output_directories


def require_digests(
    digests: Mapping[Path, str | None], matches: dict[str, list[Path]], output_directories: set[Path]
) -> None:
    """Adopt another process's `export_digests`, and raise a BenchError if the files here differ."""
    _matches.update(matches)
    _output_directories.update(output_directories)
    for path, expected in digests.items():
        _versions.setdefault(path, _Version(None, expected))
    verify_files()


def verify_files() -> None:
    """Raise a BenchError if a file no longer has the content that is in this command's cache keys."""
    for path, version in _versions.items():
        if version.digest and _is_stale(path, version):
            current = _read_version(path)
            if current.digest != version.digest:
                raise BenchError(
                    f"{path}, which a setting or constant names, changed after the command started. Run the "
                    f"command again. If the component writes to it, {OPT_OUT_HINT}, or list the constant in "
                    f"{IGNORE_ATTRIBUTE}."
                )
            _versions[path] = current


def verify_results[Result](results: Iterable[Result]) -> Iterator[Result]:
    """Yield each of `results` once `verify_files` has passed after it was computed."""
    pending_results: list[Result] = []
    next_check_time = 0.0
    has_files = any(version.digest for version in _versions.values())
    for result in results:
        pending_results.append(result)
        start_time = perf_counter()
        if not has_files or start_time >= next_check_time:
            verify_files()
            next_check_time = start_time + CHECK_INTERVAL_FACTOR * (perf_counter() - start_time)
            yield from pending_results
            pending_results.clear()
    verify_files()
    yield from pending_results


def _get_version(path: Path) -> _Version:
    if path not in _versions:
        _versions[path] = _read_version(path)
    return _versions[path]


def _read_version(path: Path) -> _Version:
    signature = _read_signature(path)
    if signature is None:
        return _Version(None, None)
    return _Version(
        signature, compute_digest([(str(file.relative_to(path)), _hash_file(file)) for file, _ in signature])
    )


def _is_stale(path: Path, version: _Version) -> bool:
    is_unverified = version.signature is None and version.digest is not None
    return is_unverified or _read_signature(path) != version.signature


def _read_signature(path: Path) -> list[tuple[Path, object]] | None:
    with suppress(OSError, ValueError):  # text may be too long for a path, or have a null character
        if path.is_dir() or (path.is_file() and path.suffix != ".log"):
            files = _list_files(path) if path.is_dir() else [path]
            return list(zip(files, stat_files(files), strict=True))
    return None


def _list_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, except hidden ones and outputs. Symbolic links are followed."""
    files: list[Path] = []
    visited_directories = set()
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        if parent.resolve() in visited_directories:
            directory_names.clear()
            continue
        visited_directories.add(parent.resolve())
        directory_names[:] = sorted(
            name
            for name in directory_names
            if not name.startswith((".", "__pycache__")) and not _is_output_directory(parent / name)
        )
        files += [
            parent / name
            for name in file_names
            if not name.startswith(".") and not name.endswith(LOG_SUFFIXES)
        ]
        if len(files) > MAX_DIRECTORY_FILES:
            raise BenchError(
                f"{directory}, which a setting names, has more than {MAX_DIRECTORY_FILES:,} files to hash. "
                f"Name a smaller directory, or {OPT_OUT_HINT}."
            )
    return sorted(filter(Path.is_file, files))


def _hash_file(path: Path) -> str | None:
    if not os.access(path, os.R_OK):
        return None
    if path.stat().st_size <= SMALL_FILE_BYTES:
        return compute_file_digest(path)
    return compute_cached_file_digest(path)
