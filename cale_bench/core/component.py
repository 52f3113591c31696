"""The cache keys of methods, decoders and tasks: hashes of their code, settings and input files."""

import inspect
import os
import sys
import uuid
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from cale_bench.utils.hashing import compute_digest, compute_file_digest
from cale_bench.versioning.fingerprints import Fingerprinter
from cale_bench.versioning.module_state import is_current_class
from cale_bench.versioning.setting_files import get_file_digests, list_strings
from cale_bench.versioning.snapshot import get_module_states, refresh_snapshot, watch_lazy_modules
from cale_bench.versioning.sources import (
    Namespace,
    get_namespace,
    is_built_in,
    is_user_namespace,
    register_component_module,
)

STANDARD_MODULES = "abc", "builtins", "typing"
INTERFACE_MODULES = __name__, "cale_bench.core.fit"  # their base classes are in no cache key
_source_digests: WeakKeyDictionary[type, str | None] = WeakKeyDictionary()


class Versioned:
    """The base class of components, whose code version is part of their cache key.

    A built-in subclass declares a `version`. A user's subclass is identified by the digest of its source
    file at import time, so any edit to that file invalidates its stored results.
    """

    # Identifies a built-in class in cache keys. Each built-in subclass sets its own, and changing the value
    # invalidates the stored results of that class and its subclasses. It is ignored in a user's class.
    cache_id: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if is_user_class(cls):
            register_component_module(cls.__module__)
            for namespace in _list_namespaces(cls):
                watch_lazy_modules(namespace)
        for base in filter(is_user_class, cls.__mro__):
            _get_source_digest(base)


def is_user_class(cls: type) -> bool:
    return not is_built_in(cls.__module__) and cls.__module__ not in STANDARD_MODULES


def _list_namespaces(cls: type) -> list[Namespace]:
    """Return the globals of the user's modules that define `cls` and its bases."""
    namespaces = {base.__module__: get_namespace(sys.modules.get(base.__module__)) for base in cls.__mro__}
    return list(filter(is_user_namespace, namespaces.values()))


def _get_source_digest(cls: type) -> str | None:
    """Return the digest of the file that defines `cls`, as it was at the first call.

    Return None for a class that is defined in a script, a notebook or a function, because its file does not
    determine the values that it reads.
    """
    if cls not in _source_digests:
        _source_digests[cls] = None
        if cls.__module__ != "__main__" and "<locals>" not in cls.__qualname__:
            with suppress(OSError, TypeError):
                _source_digests[cls] = compute_file_digest(Path(inspect.getfile(cls)))
    return _source_digests[cls]


def _get_cache_id(cls: type) -> str:
    """Return the `cache_id` that built-in `cls` declares, or its name if it is not a component class."""
    cache_id: str = vars(cls)["cache_id"] if issubclass(cls, Versioned) else cls.__name__
    return cache_id


@cache
def get_code_version(cls: type) -> list[object]:
    """Return the name and version of each class in the MRO of `cls`, and a digest of the user's modules."""
    version: list[object] = [
        _get_class_version(base)
        for base in cls.__mro__
        if base.__module__ not in (*STANDARD_MODULES, *INTERFACE_MODULES)
    ]
    if is_user_class(cls) and has_stable_code_version(cls):
        module_digest = _hash_modules(cls, ())
        if module_digest:
            version.append(module_digest)
    return version


def _get_class_version(cls: type) -> tuple[str, object]:
    if not is_user_class(cls):
        return _get_cache_id(cls), vars(cls).get("version")
    # Changes to a class with no source digest cannot be detected, so its version matches no stored row.
    return cls.__name__, _get_source_digest(cls) or uuid.uuid4().hex


@cache
def _hash_modules(cls: type, module_names: tuple[str, ...]) -> str | None:
    """Hash the user's modules that `cls` depends on, and those in `module_names`.

    Return None if the source file of `cls` alone determines them.
    """
    bases = list(filter(is_user_class, cls.__mro__))
    # After a reload, the attributes of a previous class are in no module's state.
    fingerprinter = Fingerprinter()
    replaced_classes = [fingerprinter.hash_value(base) for base in bases if not is_current_class(base)]
    states = get_module_states([*_list_namespaces(cls), *fingerprinter.namespaces.values()], module_names)
    is_self_contained = all(
        (state.name, state.source_digest, state.values) == (cls.__module__, _get_source_digest(cls), {})
        for state in states
    )
    if is_self_contained and not replaced_classes:
        return None
    return compute_digest(
        [(state.name, state.source_digest, state.values) for state in states], replaced_classes
    )


def has_stable_code_version(cls: type) -> bool:
    """Return whether another process would compute the same code version for `cls`."""
    return all(_get_source_digest(base) for base in cls.__mro__ if is_user_class(base))


def refresh_versions() -> set[str]:
    """Clear the cached versions at the start of a command.

    Return the names of the user's modules that the caller has changed since the previous command.
    """
    get_code_version.cache_clear()
    _hash_modules.cache_clear()
    return refresh_snapshot()


def compute_fingerprint(component: Any, excluded_fields: tuple[str, ...] = ()) -> str:
    """Hash the code version and the fields of a method, decoder or task, except `excluded_fields`.

    For a user's class, the hash also covers the files and modules that its settings name.
    """
    cls = component.__class__
    settings = {key: value for key, value in asdict(component).items() if key not in excluded_fields}
    if not is_user_class(cls):
        return compute_digest(get_code_version(cls), settings)
    parts: list[object] = [
        get_code_version(cls),
        {key: _convert_paths(value) for key, value in settings.items()},
    ]
    if file_digests := get_file_digests(cls, settings):
        parts.append(file_digests)
    module_digest = _hash_modules(cls, list_module_names(settings))
    if module_digest != _hash_modules(cls, ()):
        parts.append(module_digest)
    return compute_digest(*parts)


def list_module_names(settings: dict[str, Any]) -> tuple[str, ...]:
    """Return the strings in `settings` that `importlib.import_module` would accept."""
    return tuple(text for text in list_strings(settings) if all(map(str.isidentifier, text.split("."))))


def _convert_paths(value: object) -> object:
    """Replace path objects by strings, which JSON can encode."""
    if isinstance(value, list | tuple):
        return [_convert_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
