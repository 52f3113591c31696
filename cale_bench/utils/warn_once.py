"""Warnings that are printed once per command, however often their cause is encountered."""

import sys
from collections.abc import Hashable

_warned_keys: set[Hashable] = set()


def warn_once(key: Hashable, message: str) -> None:
    if key not in _warned_keys:
        _warned_keys.add(key)
        print(f"warning: {message}", file=sys.stderr)


def reset_warnings() -> None:
    """Call this at the start of a command, because one process may run several."""
    _warned_keys.clear()
