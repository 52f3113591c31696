"""Imports the classes that YAML files name, and unloads a user's modules so that an edit is seen."""

import importlib
import pkgutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cale_bench.config.registry import COMPONENT_GROUPS
from cale_bench.core.component import refresh_versions
from cale_bench.versioning.imports import imported_modules, record_imports
from cale_bench.versioning.sources import get_namespace, is_built_in, is_edited


@dataclass
class _ImportState:
    directories: list[str] = field(default_factory=list)  # added to sys.path
    is_patched: bool = False  # whether the caller has changed a value in one of `imported_modules`


_state = _ImportState()


def add_search_path(config_dir: Path) -> None:
    """Extend sys.path, so that a `_target_` can name a module in `config_dir` or beside its YAML file."""
    for directory in (str(config_dir / name) for name in ("", *COMPONENT_GROUPS)):
        if directory not in sys.path:
            sys.path.append(directory)
            _state.directories.append(directory)


def import_target(target: str) -> Any:
    if is_built_in(target):
        return pkgutil.resolve_name(target)
    with record_imports():
        return pkgutil.resolve_name(target)


def unload_modules(config_dir: Path | None = None) -> None:
    """Reset the import state before a command whose config directory is `config_dir`.

    Of the modules that earlier commands imported, unload those in a config directory, or all of them if one
    was edited. Modules that the caller has patched stay loaded while `config_dir` is unchanged.
    """
    for name, module in list(imported_modules.items()):
        if sys.modules.get(name) is not module:  # the caller has removed or replaced it
            del imported_modules[name]
    _state.is_patched |= not refresh_versions().isdisjoint(imported_modules)
    importlib.invalidate_caches()
    has_edits = any(is_edited(get_namespace(module)) for module in imported_modules.values())
    is_same_directory = config_dir is not None and str(config_dir.resolve()) in _state.directories
    if _state.is_patched and is_same_directory and not has_edits:
        return
    for name in [name for name in imported_modules if has_edits or _is_in_config_directory(name)]:
        _unload_module(name)
    sys.path[:] = [directory for directory in sys.path if directory not in _state.directories]
    _state.directories.clear()
    _state.is_patched = False


def _unload_module(name: str) -> None:
    module = imported_modules.pop(name)
    del sys.modules[name]
    # `from package import module` would otherwise still find it.
    parent_name, _, attribute = name.rpartition(".")
    parent = get_namespace(sys.modules.get(parent_name))
    if parent.get(attribute) is module and parent_name not in imported_modules:
        del parent[attribute]


def _is_in_config_directory(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    names = package, f"{package}.py"
    return any(Path(directory, name).exists() for directory in _state.directories for name in names)
