"""Finds the user's modules that a module imports. It never executes one."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from types import ModuleType

from cale_bench.versioning.sources import (
    Namespace,
    get_namespace,
    get_source,
    is_user_namespace,
    is_user_path,
    read_source,
)
from cale_bench.versioning.syntax import Source

IMPORT_FUNCTIONS = "import_module", "__import__"


@dataclass(frozen=True, eq=False)
class UserModule:
    name: str
    source: Source
    namespace: Namespace | None = None  # None if it is not loaded

    @classmethod
    def from_namespace(cls, namespace: Namespace) -> "UserModule":
        return cls(namespace["__name__"], get_source(namespace), namespace)


imported_modules: dict[str, ModuleType] = {}  # the modules that a command imported, not its caller
# For the current command: modules that were not loaded when first looked up, or None if they were not found.
located_modules: dict[str, UserModule | None] = {}


@contextmanager
def record_imports() -> Iterator[None]:
    """Add the user's new modules to `imported_modules`, and write no bytecode."""
    previous_names = set(sys.modules)
    # Cached bytecode outlives an edit that keeps a file's size within the same second.
    previous_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_flag
        for name in sys.modules.keys() - previous_names:
            namespace = get_namespace(sys.modules[name])
            with suppress(KeyError, TypeError):  # a namespace package whose parent has left sys.modules
                paths = [namespace["__file__"]] if namespace.get("__file__") else namespace["__path__"]
                if any(is_user_path(name, str(path)) for path in paths):
                    imported_modules[name] = sys.modules[name]


def find_module(name: str, memo: dict[str, UserModule | None]) -> UserModule | None:
    """Return the user's module of that name. `memo` keeps the first result for one that is not loaded."""
    if name not in memo:
        if name in sys.modules:
            namespace = get_namespace(sys.modules[name])
            return UserModule.from_namespace(namespace) if is_user_namespace(namespace) else None
        spec, _ = _find_paths(name)
        memo[name] = None
        if spec and spec.has_location and is_user_path(name, str(spec.origin)):
            memo[name] = UserModule(name, read_source(str(spec.origin), spec.loader))
    return memo[name]


def _find_paths(name: str) -> tuple[ModuleSpec | None, list[str]]:
    """Return the spec of a module that is not loaded, and its `__path__`."""
    parent_name, _, child_name = name.rpartition(".")
    with suppress(ImportError, KeyError, TypeError, ValueError):
        if name in sys.modules:
            return None, list(get_namespace(sys.modules[name]).get("__path__", ()))
        if parent_name:  # `find_spec` would import the parent package
            _, parent_paths = _find_paths(parent_name)
            spec = PathFinder.find_spec(child_name, parent_paths)
        else:
            spec = find_spec(name)
        if spec:
            return spec, list(spec.submodule_search_locations or ())
    return None, []


def list_imports(module: UserModule, *, enter_functions: bool) -> list[str]:
    """Return the names that `module` may import as modules, and those of all parent packages."""
    is_package = module.source.path.stem == "__init__"
    package = module.name if is_package else module.name.rpartition(".")[0]
    constants = module.source.literals | (
        module.namespace or {"__name__": module.name, "__package__": package}
    )
    names = [package]
    for node in module.source.walk_nodes(enter_functions=enter_functions):
        with suppress(ImportError):  # a relative import outside a package
            names += _get_module_names(node, constants)
    split_names = [name.split(".") for name in names if name]
    return sorted({".".join(parts[: index + 1]) for parts in split_names for index in range(len(parts))})


def resolve_import_from(node: ast.ImportFrom, namespace: Mapping[str, object]) -> str:
    """Return the absolute name of the module in a `from ... import` statement."""
    return resolve_name("." * node.level + (node.module or ""), str(namespace.get("__package__") or ""))


def _get_module_names(node: ast.AST, constants: Mapping[str, object]) -> list[str]:
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            return [f"{resolve_import_from(node, constants)}.{alias.name}" for alias in node.names]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in IMPORT_FUNCTIONS:
            arguments = dict(zip(("name", "package"), node.args, strict=False))
            arguments |= {str(keyword.arg): keyword.value for keyword in node.keywords}
            if module_name := _evaluate_string(arguments.get("name"), constants):
                return [resolve_name(module_name, _evaluate_string(arguments.get("package"), constants))]
    return []


def _evaluate_string(node: ast.expr | None, constants: Mapping[str, object]) -> str | None:
    """Return the value of a string literal, or of a global such as __package__."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name():
            value = constants.get(node.id)
            return value if isinstance(value, str) else None
    return None
