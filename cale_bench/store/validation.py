"""Errors and warnings for JSON files in the store that are damaged, foreign or of a newer format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import read_json
from cale_bench.utils.redaction import redact_secrets
from cale_bench.utils.warn_once import warn_once


def read_versioned_json(path: Path, description: str, expected_format: int) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise BenchError unless its `format` is `expected_format`.

    `description` names the expected type of file in the message, such as "stored run".
    """
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise BenchError(
            f"{path} is not a {description} (expected a JSON object with an integer `format`). "
            "Move it out of the output directory."
        )
    if content["format"] != expected_format:
        raise BenchError(
            f"{path} has format {content['format']}, and this release reads {expected_format}. "
            "Upgrade cale-bench."
        )
    return content


@contextmanager
def wrap_validation_errors(path: Path) -> Iterator[None]:
    """Convert msgspec's errors to a BenchError that names `path`."""
    try:
        yield
    except (msgspec.ValidationError, UnicodeError) as error:  # a key may contain a lone surrogate
        raise BenchError(f"{path} is damaged ({error}). Restore it, or move it away.") from error


def warn_skipped_file(path: Path, description: str, error: Exception) -> None:
    """Print `error` on stderr, unless this command has already reported `path`."""
    warn_once(path.parent.resolve() / path.name, f"skipped a {description}: {redact_secrets(str(error))}")
