"""Distinguishes a user's modules from libraries, and records the source that each was imported from."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from cale_bench.versioning.syntax import Source

# A module's globals. Functions keep them alive after the module has left sys.modules.
Namespace = dict[str, Any]

LIBRARIES = {"cale_bench", "numpy", "torch", "transformers"}  # even if they are installed from a checkout
SOURCE_ATTRIBUTE = "__cale_bench_source__"
_component_packages: set[str] = set()  # top-level packages that define a method, decoder or task


def is_built_in(dotted_name: str) -> bool:
    """Return whether a module name or a `_target_` is in this package."""
    return dotted_name.startswith("cale_bench.")


def register_component_module(module_name: str) -> None:
    """Mark the module's package as the user's, and record loaded modules' sources before any edit."""
    _component_packages.add(module_name.partition(".")[0])
    for module in list(sys.modules.values()):
        namespace = get_namespace(module)
        if is_user_namespace(namespace):
            get_source(namespace)


def get_namespace(module: object) -> Namespace:
    """Return the globals of `module` without triggering a lazy loader, or {} if it is not a module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: Namespace = object.__getattribute__(module, "__dict__")
    return namespace


def is_user_path(module_name: str, path: str) -> bool:
    package = module_name.partition(".")[0]
    if package in LIBRARIES or package in ("__main__", "__mp_main__"):
        return False
    if "site-packages" in path or "dist-packages" in path:
        return package in _component_packages
    return not path.startswith(_get_stdlib_prefixes())


@cache
def _get_stdlib_prefixes() -> tuple[str, ...]:
    directories = Path(sysconfig.get_path("stdlib")), Path(os.__file__).parent
    return tuple(f"{path}{os.sep}" for directory in directories for path in (directory, directory.resolve()))


def is_user_namespace(namespace: Namespace) -> bool:
    """Return whether `namespace` belongs to a user's module that has a file, not a script or notebook."""
    path = namespace.get("__file__")
    return isinstance(path, str) and is_user_path(str(namespace.get("__name__")), path)


def is_script_namespace(namespace: Namespace) -> bool:
    """Return whether `namespace` belongs to a script, a notebook or `exec`."""
    name = namespace.get("__name__")
    return name == "__main__" or ("__file__" not in namespace and name not in sys.modules)


def get_source(namespace: Namespace) -> Source:
    """Return the file as it was when first read. `importlib.reload` replaces __spec__, which resets it."""
    spec = namespace.get("__spec__")
    if SOURCE_ATTRIBUTE not in namespace or namespace[SOURCE_ATTRIBUTE][0] is not spec:
        set_source(namespace, read_source(namespace["__file__"], namespace.get("__loader__")))
    source: Source = namespace[SOURCE_ATTRIBUTE][1]
    return source


def set_source(namespace: Namespace, source: Source) -> None:
    namespace[SOURCE_ATTRIBUTE] = namespace.get("__spec__"), source


def is_edited(namespace: Namespace) -> bool:
    """Return whether the module's file changed after it was imported."""
    if not is_user_namespace(namespace):
        return False
    return get_source(namespace) != read_source(namespace["__file__"], namespace.get("__loader__"))


def read_source(path: str, loader: object = None) -> Source:
    """Read `path` through `loader` if possible, which supports zip archives. An unreadable file is empty."""
    try:
        content = loader.get_data(path) if hasattr(loader, "get_data") else Path(path).read_bytes()
    except OSError:
        content = b""
    return Source(Path(path), content)
