"""The state of one imported module: its source, and every value that the source alone does not determine."""

import ast
import logging
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from cale_bench.versioning.fingerprints import (
    CachedFunction,
    Fingerprinter,
    get_class_attributes,
    is_dunder,
    unwrap_function,
)
from cale_bench.versioning.imports import resolve_import_from
from cale_bench.versioning.setting_files import list_strings
from cale_bench.versioning.sources import Namespace, get_namespace, get_source, is_user_namespace
from cale_bench.versioning.syntax import get_declarations

IGNORED_TYPES = logging.Logger, GetSetDescriptorType, MemberDescriptorType


@dataclass(frozen=True)
class ModuleState:
    name: str
    source_digest: str
    # Fingerprints by qualified name: computed constants, reassigned literals and patched functions.
    values: dict[str, str]
    references: list[Namespace] = field(compare=False, repr=False)  # the modules that its objects refer to


@dataclass(frozen=True)
class GlobalState:
    values: dict[str, str]  # as in ModuleState. It is empty if the source determines the value
    references: list[Namespace] = field(compare=False)
    paths: list[str] = field(compare=False)  # the strings in it that may name a file
    is_number: bool = field(compare=False)


def read_globals(namespace: Namespace, names: Iterable[str]) -> dict[str, GlobalState]:
    """Return the state of each of `names`, whether or not the module has it."""
    source = get_source(namespace)
    nodes = list(ast.walk(source.tree))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    # The order of a dict that was built from a set depends on PYTHONHASHSEED.
    sort_dicts = any(map(_is_set_expression, nodes))
    states = {}
    for name in names:
        reader = _StateReader(namespace, imports, sort_dicts)
        value = namespace.get(name)
        # A package gains an attribute whenever any other code imports one of its submodules.
        if is_dunder(name) or get_namespace(value).get("__name__") == f"{namespace['__name__']}.{name}":
            value = None
        else:
            reader.read_attribute("", name, namespace, source.declarations.get(name))
        references = list(reader.fingerprinter.namespaces.values())
        states[name] = GlobalState(
            reader.values, references, paths=list_strings(value), is_number=type(value) in (int, float)
        )
    return states


def clear_function_caches(namespace: Namespace) -> None:
    """Clear each `functools.cache` in a module. It cannot be hashed, and may hold stale results."""
    values = list(namespace.values())
    classes = [
        value for value in values if isinstance(value, type) and value.__module__ == namespace["__name__"]
    ]
    for value in values + [attribute for cls in classes for attribute in vars(cls).values()]:
        while isinstance(value, staticmethod | classmethod | CachedFunction | FunctionType):
            if isinstance(value, CachedFunction):
                defining_namespace = get_namespace(sys.modules.get(value.__module__))
                if (
                    defining_namespace is namespace
                    or defining_namespace.get(getattr(value, "__name__", "")) is not value
                ):
                    value.cache_clear()
            value = getattr(value, "__wrapped__", None)


class _StateReader:
    """Collects in `values` the fingerprints of the attributes that differ from their declarations."""

    def __init__(
        self, namespace: Namespace, imports: list[ast.Import | ast.ImportFrom], sort_dicts: bool
    ) -> None:
        self.namespace = namespace
        self.source = get_source(namespace)
        self.imports = imports
        self.values: dict[str, str] = {}
        self.fingerprinter = Fingerprinter(sort_dicts=sort_dicts)

    def read_attribute(
        self, prefix: str, name: str, attributes: Mapping[str, Any], node: ast.AST | None
    ) -> None:
        """Add an attribute of a module or class to `values`, if it differs from its declaration `node`."""
        value = attributes.get(name)
        qualified_name = prefix + name
        if qualified_name in self.source.ignored_names:
            return
        if name not in attributes:
            if node and not is_dunder(name) and not isinstance(node, ast.Call):  # dataclasses.field()
                self.values[qualified_name] = "deleted"
        elif isinstance(node, ast.ClassDef) and self._is_declared_class(value, qualified_name, node):
            members = get_class_attributes(attributes[name])
            declarations = get_declarations(node.body)
            for member in sorted({*members, *declarations}):
                self.read_attribute(f"{qualified_name}.", member, members, declarations.get(member))
        elif not (isinstance(value, IGNORED_TYPES) or self._is_declared(name, value, node)):
            self.values[qualified_name] = self.fingerprinter.hash_value(value)

    def _is_declared(self, name: str, value: object, node: ast.AST | None) -> bool:
        match node:
            case ast.FunctionDef():
                return self._is_declared_function(unwrap_function(value), node)
            case ast.Call(func=ast.Name(id="field") | ast.Attribute(attr="field")):
                defaults = [keyword.value for keyword in node.keywords if keyword.arg == "default"]
                return self._match_literals([value], defaults)
            case ast.expr():
                return self._match_literals([value], [node])
        return node is None and any(self._is_imported(name, value, statement) for statement in self.imports)

    def _is_declared_class(self, value: object, qualified_name: str, node: ast.ClassDef) -> bool:
        if not isinstance(value, type):
            return False
        base_names = [ast.unparse(base).rpartition(".")[2] for base in node.bases] or ["object"]
        return (
            (value.__module__, value.__qualname__) == (self.namespace["__name__"], qualified_name)
            and [base.__name__ for base in value.__bases__] == base_names
            # After a module is reloaded, a subclass elsewhere still inherits from its previous class.
            and all(is_current_class(base) for base in value.__bases__)
        )

    def _is_declared_function(self, function: object, node: ast.FunctionDef) -> bool:
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (
            isinstance(function, FunctionType)
            and function.__globals__ is self.namespace
            and function.__code__ in self.source.code_objects
            and function.__code__.co_firstlineno == first_line
            and vars(function).keys() <= {"__isabstractmethod__", "__override__"}
            and self._match_literals(
                [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()],
                [*node.args.defaults, *filter(None, node.args.kw_defaults)],
            )
        )

    def _match_literals(self, values: list[object], nodes: list[ast.expr]) -> bool:
        with suppress(ValueError, TypeError):
            literals = [ast.literal_eval(node) for node in nodes]
            return Fingerprinter().hash_value(values) == Fingerprinter().hash_value(literals)
        return False

    def _is_imported(self, name: str, value: object, node: ast.Import | ast.ImportFrom) -> bool:
        """Return whether `node` binds `name` to `value`, which then belongs to the imported module."""
        for alias in node.names:
            if isinstance(node, ast.Import):
                module_name = alias.name if alias.asname else alias.name.partition(".")[0]
                if name == (alias.asname or module_name) and value is sys.modules.get(module_name):
                    return True
            elif name == (alias.asname or alias.name) or alias.name == "*":
                with suppress(ImportError, KeyError, AttributeError):
                    module = sys.modules[resolve_import_from(node, self.namespace)]
                    if value is getattr(module, name if alias.name == "*" else alias.name):
                        return True
        return False


def is_current_class(cls: type) -> bool:
    """Return whether importing the name of `cls` gives `cls`. It is always true of a library's class."""
    if cls.__module__ not in sys.modules:
        return False
    value: object = sys.modules[cls.__module__]
    if not is_user_namespace(get_namespace(value)):
        return True
    for name in cls.__qualname__.split("."):
        value = getattr(value, name, None)
    return value is cls


def _is_set_expression(node: ast.AST) -> bool:
    match node:
        case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset")):
            return True
    return False
