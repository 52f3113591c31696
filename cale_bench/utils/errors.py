"""`BenchError`, and functions that build error messages and classify other libraries' errors."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from cale_bench.utils.redaction import redact_secrets

MAX_SUMMARY_LENGTH = 200
_OUT_OF_MEMORY_PATTERN = (
    "MemoryError|out of memory|allocate memory|not enough memory|bad_alloc|STATUS_ALLOC_FAILED"
)


class BenchError(Exception):
    """An error that the user can fix. Its message gives the cause and the fix in one or two lines."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_secrets(message))


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> BenchError:
    """Return an error that suggests the closest of `valid_names`, or lists them all if none is close."""
    sorted_names = sorted(valid_names)
    if close_matches := get_close_matches(name, sorted_names, n=1):
        return BenchError(f"unknown {category} {name!r}. Did you mean {close_matches[0]}?")
    return BenchError(f"unknown {category} {name!r}. Choose from: {', '.join(sorted_names)}.")


def require_positive(group: str, component: object, *keys: str) -> None:
    """Raise a BenchError if one of the settings `keys` of `component` is less than 1. None is allowed."""
    for key in keys:
        value = getattr(component, key)
        if value is not None and value < 1:
            raise BenchError(f"{group}.{key}={value}, but it must be 1 or more.")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation.

    It matches the text, because torch has an exception class for its CUDA allocator only, and none for the
    CPU allocator or cuBLAS.
    """
    return bool(re.search(_OUT_OF_MEMORY_PATTERN, repr(error)))


def summarize_error(error: BaseException) -> str:
    """Return the redacted and truncated first line of a library's error, to quote in a BenchError."""
    message = str(error).strip() or type(error).__name__
    return redact_secrets(message).splitlines()[0][:MAX_SUMMARY_LENGTH]
