"""Checks of the user's code that `evaluate` and `load_cell` share."""

import warnings
from collections.abc import Iterable

from cale_bench.core.component import get_code_version
from cale_bench.versioning.snapshot import list_edited_modules


def warn_about_edited_modules(components: Iterable[object]) -> None:
    """Warn if `components` would run code that differs from the files on disk."""
    for component in components:
        cls: type = type(component)
        get_code_version(cls)  # adds its modules to the snapshot
    if module_names := list_edited_modules():
        warnings.warn(
            f"the code of {', '.join(module_names)} changed on disk after it was imported, so this process "
            "runs the previous version. Restart Python, or use importlib.reload.",
            stacklevel=3,
        )
