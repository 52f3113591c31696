"""The state of the user's modules as it was when a command first read it.

A running component may fill a module-level cache or advance a counter, which must not change its key. So a
global is read once, and is kept until the caller changes a module or a file between two commands.

A module is lazy if only function bodies import it. Its state must be the same whether or not it is loaded, so
of its values only those count that differ from their values after its import.
"""

import ast
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from cale_bench.utils.errors import BenchError
from cale_bench.versioning import setting_files
from cale_bench.versioning.fingerprints import tensor_digests
from cale_bench.versioning.imports import (
    IMPORT_FUNCTIONS,
    UserModule,
    find_module,
    imported_modules,
    list_imports,
    located_modules,
)
from cale_bench.versioning.module_state import GlobalState, ModuleState, clear_function_caches, read_globals
from cale_bench.versioning.sources import Namespace, get_namespace, get_source, is_edited, set_source
from cale_bench.versioning.syntax import IGNORE_ATTRIBUTE, Source, list_output_names


@dataclass
class _Entry:
    """The recorded states of one module's globals, by name."""

    namespace: Namespace
    source: Source
    initial: dict[str, GlobalState] = field(default_factory=dict)  # in cache keys
    latest: dict[str, GlobalState] = field(default_factory=dict)  # after components last ran
    # Only for a lazy module: each global after the import, and its `_hash_inputs` at that time.
    imported: dict[str, tuple[GlobalState, list[str]]] | None = None
    # Each global that a run changed: its value afterwards, and the files of that run.
    mutations: dict[str, tuple[GlobalState, dict[Path, str]]] = field(default_factory=dict)


_entries: dict[int, _Entry] = {}  # by the id of the namespace
_active_ids: set[int] = set()  # of the entries that the current command uses


def get_module_states(
    roots: Iterable[Namespace], setting_texts: Collection[str] = (), extra_names: Collection[str] = ()
) -> list[ModuleState]:
    """Return the states of `roots` and of all the user's modules that they depend on, transitively.

    `setting_texts` may name further modules. `extra_names` are referenced by code that is in no module.
    """
    namespaces = {id(namespace): namespace for namespace in roots}
    while True:
        modules = _find_dependencies(namespaces.values(), setting_texts, located_modules)
        names = set(extra_names).union(*(module.source.referenced_names for module in modules))
        output_names = list_output_names([module.source for module in modules])
        states = [_get_state(module, is_lazy, names, output_names) for module, is_lazy in modules.items()]
        references = {id(namespace): namespace for state in states for namespace in state.references}
        if references.keys() <= namespaces.keys():
            return sorted(states, key=lambda state: (state.name, state.source_digest))
        namespaces |= references


def _find_dependencies(
    roots: Iterable[Namespace], setting_texts: Collection[str], memo: dict[str, UserModule | None]
) -> dict[UserModule, bool]:
    """Return `roots` and the modules that they import, each with whether it is lazy."""
    modules = [UserModule.from_namespace(namespace) for namespace in roots]
    is_lazy = {id(module.source): False for module in modules}
    for enter_functions in False, True:
        for module in modules:
            names = list_imports(module, enter_functions=enter_functions)
            if enter_functions and not module.source.referenced_names.isdisjoint(IMPORT_FUNCTIONS):
                names += setting_texts
            for dependency in filter(None, (find_module(name, memo) for name in names)):
                if id(dependency.source) not in is_lazy and (enter_functions or dependency.namespace):
                    is_lazy[id(dependency.source)] = enter_functions
                    modules.append(dependency)
    return {module: is_lazy[id(module.source)] for module in modules}


def _get_state(module: UserModule, is_lazy: bool, names: set[str], output_names: set[str]) -> ModuleState:
    source = module.source
    namespace = module.namespace
    if "globals" in source.referenced_names or f"{module.name.rpartition('.')[2]}.*" in names:
        names = {*names, *source.declarations, *(namespace or ())}
    names = names - source.ignored_names
    input_names = names - output_names
    states = _read_initial(namespace, names) if namespace else {}
    if is_lazy and namespace:
        imported = _record_import(namespace)
        states = {
            name: state
            for name, state in states.items()
            if name not in imported
            or imported[name][0] != state
            # It was computed from a file or variable that has changed since.
            or (state.values and not state.paths and imported[name][1] != _hash_inputs(source, name))
        }
        states = {name: state for name, state in states.items() if state.values}
    values = {key: value for state in states.values() for key, value in state.values.items()}
    inputs = {
        name: setting_files.hash_constant(name, states[name].paths) for name in input_names & states.keys()
    }
    if is_lazy:
        _import_hook.watch_module(module.name)
        inputs |= {name: _hash_inputs(source, name) for name in input_names - states.keys()}
    values |= {f"{name} (inputs)": str(digests) for name, digests in inputs.items() if digests}
    references = [reference for state in states.values() for reference in state.references]
    return ModuleState(module.name, source.digest, values, references)


def _hash_inputs(source: Source, name: str) -> list[str]:
    """Hash the files and environment variables that the assignment of a global names."""
    if not isinstance(source.declarations.get(name), ast.expr):
        return []
    strings = source.list_strings(name)
    paths = [*strings, *(str(source.path.parent / text) for text in strings)]
    variables = []
    if name not in source.literals:
        variables = [os.environ[text] for text in strings if text in os.environ]
    return sorted({*setting_files.hash_constant(name, paths), *variables})


def _get_entry(namespace: Namespace) -> _Entry:
    entry = _entries.get(id(namespace))
    if entry is None or entry.source is not get_source(namespace):  # importlib.reload replaces the source
        entry = _entries[id(namespace)] = _Entry(namespace, get_source(namespace))
    return entry


def _read_initial(namespace: Namespace, names: set[str]) -> dict[str, GlobalState]:
    """Return the states of the literals, functions and classes, and of the other globals in `names`."""
    entry = _get_entry(namespace)
    source = entry.source
    _active_ids.add(id(namespace))
    if not entry.initial:
        clear_function_caches(namespace)
    definitions = [name for name, node in source.declarations.items() if isinstance(node, ast.stmt)]
    names = {*names, *source.literals, *definitions} - source.ignored_names
    new_states = read_globals(namespace, names - entry.initial.keys())
    entry.initial |= new_states
    entry.latest |= new_states
    for name in sorted(names & entry.mutations.keys()):
        state, file_digests = entry.mutations[name]
        if entry.latest[name] != state:
            continue
        if path := setting_files.find_changed_file(file_digests):
            raise BenchError(
                f"{path} changed, and {namespace['__name__']}.{name}, which an earlier run modified, may "
                f"hold its previous content. Reset {name} or restart Python. If no result depends on it, "
                f'add {IGNORE_ATTRIBUTE} = ["{name}"] to {source.path.name}.'
            )
    return {name: entry.initial[name] for name in sorted(names)}


def _record_import(
    namespace: Namespace, *, is_fresh: bool = False
) -> dict[str, tuple[GlobalState, list[str]]]:
    """Return the globals of a lazy module as first read. `is_fresh` means that its import just finished."""
    entry = _get_entry(namespace)
    if entry.imported is None:
        source = entry.source
        names = set(namespace)
        if not is_fresh:  # the caller may have changed a literal that the module's own statements do not use
            nodes = source.walk_nodes(enter_functions=False)
            identifiers = [node.id for node in nodes if isinstance(node, ast.Name)]
            literals = source.literals.items()
            names -= {
                name for name, value in literals if value not in ([], {}) and identifiers.count(name) == 1
            }
        else:
            names |= source.declarations.keys()
        states = read_globals(namespace, names)
        entry.imported = {name: (state, _hash_inputs(source, name)) for name, state in states.items()}
    return entry.imported


class _ImportHook:
    """A `sys.meta_path` finder that gives the lazy modules a `_RecordingLoader`."""

    def __init__(self) -> None:
        self.module_names: set[str] = set()
        self.is_running = False  # whether a command is in progress

    def watch_module(self, module_name: str) -> None:
        self.module_names.add(module_name)
        if self not in sys.meta_path:  # after the finders of built-in and frozen modules
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self.module_names:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        spec = next(filter(None, specs), None)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _RecordingLoader(name, spec.loader.path)
        return spec


class _RecordingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """In a command, execute the source that is in its cache keys, even if the file was edited since."""
        namespace = get_namespace(module)
        located_module = located_modules.get(self.name) if _import_hook.is_running else None
        if located_module:
            set_source(namespace, located_module.source)
        exec(compile(get_source(namespace).content, self.path, "exec", dont_inherit=True), namespace)
        imported = _record_import(namespace, is_fresh=True)
        if located_module:
            imported_modules[self.name] = module
            _active_ids.add(id(namespace))
            entry = _get_entry(namespace)
            entry.initial = {name: state for name, (state, _) in imported.items()}
            entry.latest = dict(entry.initial)


_import_hook = _ImportHook()


def watch_lazy_modules(namespace: Namespace) -> None:
    """Record the lazy modules of a new component class, before the caller can reassign their globals."""
    for module, is_lazy in _find_dependencies([namespace], (), {}).items():
        if is_lazy:
            _import_hook.watch_module(module.name)
            if module.namespace and not getattr(module.namespace.get("__spec__"), "_initializing", False):
                _record_import(module.namespace)


def refresh_snapshot() -> set[str]:
    """Start a new command. Return the names of the modules that changed since components last ran."""
    for memo in _active_ids, located_modules, tensor_digests:
        memo.clear()
    for key, entry in list(_entries.items()):
        if get_namespace(sys.modules.get(entry.namespace["__name__"])) is not entry.namespace:
            del _entries[key]
    changed_names = {
        entry.namespace["__name__"]
        for entry in _entries.values()
        if read_globals(entry.namespace, entry.latest) != entry.latest
    }
    # A cache in any module may hold values derived from what changed, so its content now counts.
    if setting_files.refresh_files() or changed_names:
        for entry in _entries.values():
            entry.initial = {}
            entry.latest = {}
    return changed_names


def pin_sources() -> None:
    """Make later imports of a lazy module execute the source that `get_module_states` hashed."""
    _import_hook.is_running = True


@contextmanager
def ignore_state_changes() -> Iterator[None]:
    """Attribute what changes in this context to the running components, so that their keys stay the same."""
    pin_sources()
    try:
        yield
    finally:
        _import_hook.is_running = False
        for entry in (_entries[key] for key in _active_ids):
            for name, state in read_globals(entry.namespace, entry.latest).items():
                previous = entry.latest[name]
                if state != previous and not (state.is_number and previous.is_number):  # not a counter
                    recorded_state, file_digests = entry.mutations.get(name, (None, {}))
                    file_digests = file_digests if recorded_state == previous else {}
                    entry.mutations[name] = state, setting_files.get_used_files() | file_digests
                entry.latest[name] = state


def list_edited_modules() -> list[str]:
    """Return the modules of the current command whose files changed after they were imported."""
    namespaces = [_entries[key].namespace for key in _active_ids]
    return sorted(namespace["__name__"] for namespace in namespaces if is_edited(namespace))
