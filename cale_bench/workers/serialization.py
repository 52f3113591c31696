"""Serializes tasks for workers and cluster jobs.

Samples are stored under the sender's code version, so the receiver rejects a task if its code differs.
"""

import importlib
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict, is_dataclass, replace
from io import BytesIO
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from cale_bench.core.component import (
    Versioned,
    get_code_version,
    has_stable_code_version,
    is_user_class,
    list_module_names,
)
from cale_bench.utils.errors import BenchError, is_out_of_memory, summarize_error
from cale_bench.versioning import setting_files
from cale_bench.versioning.imports import located_modules, record_imports
from cale_bench.versioning.module_state import ModuleState
from cale_bench.versioning.snapshot import get_module_states, pin_sources
from cale_bench.versioning.sources import Namespace, get_namespace, is_user_namespace
from cale_bench.versioning.syntax import IGNORE_ATTRIBUTE


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Records the code that is pickled by reference, which may change before the receiver imports it.

    A class that is defined in a script or a notebook is pickled by value.
    """

    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.class_versions: dict[type, object] = {}
        self.namespaces: list[Namespace] = []  # of the user's modules that the receiver will import
        self.setting_strings: set[str] = set()  # string settings, which may name a module
        self.code_names: set[str] = set()  # the names that a script's functions refer to

    def reducer_override(self, item: object) -> object:
        reduced = super().reducer_override(item)
        if isinstance(item, Versioned) and is_dataclass(item) and is_user_class(type(item)):
            settings = asdict(item)
            setting_files.register_files(type(item), settings)
            self.setting_strings.update(list_module_names(settings))
        if isinstance(item, CodeType):
            self.code_names.update(item.co_names)
        if reduced is not NotImplemented:
            return reduced
        module = sys.modules.get(item.__module__) if isinstance(item, type | FunctionType) else item
        namespace = get_namespace(module)
        if is_user_namespace(namespace):
            self.namespaces.append(namespace)
        if isinstance(item, type) and issubclass(item, Versioned) and has_stable_code_version(item):
            cls: type = item
            self.class_versions[cls] = get_code_version(cls)
        return reduced


def serialize_task(content: object) -> bytes:
    """Pickle `content` with the versions of the code and the files that it depends on."""
    buffer = BytesIO()
    pickler = _TaskPickler(buffer)
    try:
        pickler.dump(content)
    except (TypeError, pickle.PicklingError) as error:
        raise BenchError(
            f"a method, decoder or task cannot be sent to another process: {summarize_error(error)}. "
            "Define its class in a module."
        ) from error
    referenced_names = pickler.setting_strings, pickler.code_names
    module_states = [
        replace(state, references=[]) for state in get_module_states(pickler.namespaces, *referenced_names)
    ]
    root_names = [namespace["__name__"] for namespace in pickler.namespaces]
    # A component may have extended sys.path since these were looked up.
    missing_modules = {name: None for name, module in located_modules.items() if module is None}
    modules = module_states, root_names, referenced_names
    versions = pickle.dumps(pickler.class_versions), modules, missing_modules, setting_files.export_digests()
    return pickle.dumps((sys.path, _get_engine_version(), versions, buffer.getvalue()))


def deserialize_task(serialized_task: bytes) -> Any:
    """Return the content of `serialize_task`. Raise BenchError if the code that it depends on has changed."""
    sender_path, engine_version, versions, content = pickle.loads(serialized_task)
    class_versions, modules, missing_modules, file_digests = versions
    if engine_version != _get_engine_version():
        raise BenchError("cale-bench changed after the command started.")
    sys.path += [directory for directory in sender_path if directory not in sys.path]
    setting_files.require_digests(*file_digests)
    located_modules.update(missing_modules)
    with record_imports():
        _check_code(pickle.loads(class_versions), *modules)
    pin_sources()
    return pickle.loads(content)


def _check_code(
    class_versions: dict[type, object],
    expected_states: list[ModuleState],
    root_names: list[str],
    referenced_names: tuple[set[str], set[str]],
) -> None:
    """Raise BenchError unless the user's modules, as imported here, match the sender's."""
    roots = []
    for name in dict.fromkeys(root_names):
        with suppress(ImportError):  # it is reported as a difference
            roots.append(get_namespace(importlib.import_module(name)))
    states = {state.name: state for state in get_module_states(roots, *referenced_names)}
    differences = [
        _describe_difference(expected, states.get(expected.name))
        for expected in expected_states
        if expected != states.get(expected.name)
    ]
    class_names = [
        cls.__name__ for cls, version in class_versions.items() if get_code_version(cls) != version
    ]
    if class_names or differences:
        subject = class_names[0] if class_names else "a module"
        raise BenchError(
            " ".join([f"the code of {subject} changed after the command started.", *differences[:1]])
        )


def _describe_difference(expected: ModuleState, actual: ModuleState | None) -> str:
    if actual is None:
        return f"Module {expected.name} cannot be imported."
    if actual.source_digest != expected.source_digest:
        return f"Module {expected.name} was edited."
    name, _ = min(expected.values.items() ^ actual.values.items())
    name = name.partition(" ")[0]
    return (
        f"{expected.name}.{name} has a different value in a new process. If no result depends on it, add "
        f'{IGNORE_ATTRIBUTE} = ["{name}"] to that module. Otherwise make it a setting, or leave out workers= '
        "and cluster=."
    )


def _get_engine_version() -> int:
    # Imported late: huggingface_hub reads the environment on import, and a job must set that first.
    from cale_bench.engine.checkpoint import ENGINE_VERSION

    return ENGINE_VERSION


def format_remote_error(error: Exception) -> str:
    """Return a message for the sender of the task. For an unexpected error, also print the traceback."""
    if isinstance(error, BenchError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory. Lower workers=, kv_gb= or batch_tokens=."
    if not isinstance(error, OSError):
        traceback.print_exception(error)
    return f"{type(error).__name__}: {summarize_error(error)}"
