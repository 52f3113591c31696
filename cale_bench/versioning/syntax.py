"""Static analysis of a module's source: its globals, imports and references."""

import ast
import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any

IGNORE_ATTRIBUTE = "__cale_bench_ignore__"
MAIN_GUARD = "__name__ == '__main__'"
FALSE_ON_IMPORT = MAIN_GUARD, "TYPE_CHECKING", "typing.TYPE_CHECKING"
FUNCTION_NODES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
WRITE_FUNCTION = re.compile(r"save(z|txt|fig)?|save_file|to_(csv|json|parquet)|FileHandler|makedirs")


@dataclass(frozen=True)
class Source:
    """The content of a module's file, and properties that are derived from it without executing it."""

    path: Path
    content: bytes

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree. It is empty for an extension module, or a file that does not parse."""
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return ast.parse(self.content)
        return ast.Module([], [])

    @cached_property
    def code_objects(self) -> set[CodeType]:
        """The code of every function that this source defines, at any depth."""
        code_objects = []
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            code_objects.append(compile(self.tree, self.path, "exec", dont_inherit=True))
        for code in code_objects:
            code_objects.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
        return set(code_objects)

    @cached_property
    def declarations(self) -> dict[str, ast.AST]:
        return get_declarations(self.tree.body)

    @cached_property
    def literals(self) -> dict[str, Any]:
        literals = {}
        for name, node in self.declarations.items():
            with suppress(ValueError, TypeError):
                literals[name] = ast.literal_eval(node)
        return literals

    @cached_property
    def ignored_names(self) -> set[str]:
        names = self.literals.get(IGNORE_ATTRIBUTE, ())
        return {names} if isinstance(names, str) else set(names)

    @cached_property
    def is_script(self) -> bool:
        return any(
            isinstance(node, ast.If) and ast.unparse(node.test) == MAIN_GUARD for node in self.tree.body
        )

    def walk_nodes(self, *, enter_functions: bool = True) -> Iterator[ast.AST]:
        """Like `ast.walk`, without the code that only runs in a script or a type checker."""
        main_function = self.declarations.get("main") if self.is_script else None
        nodes: list[ast.AST] = [node for node in self.tree.body if node is not main_function]
        for node in nodes:
            yield node
            if isinstance(node, ast.If) and ast.unparse(node.test) in FALSE_ON_IMPORT:
                nodes.extend(node.orelse)
            elif enter_functions or not isinstance(node, FUNCTION_NODES):
                nodes.extend(ast.iter_child_nodes(node))

    @cached_property
    def referenced_names(self) -> set[str]:
        """The global and attribute names in function and class bodies.

        "helper.*" stands for all globals of `helper`, as in `getattr(helper, name)`.
        """
        skipped_scopes = {"<module>", "<genexpr>"} | ({"main"} if self.is_script else set())
        bodies = [
            code for code in self.code_objects if code.co_qualname.partition(".")[0] not in skipped_scopes
        ]
        names = {name for code in bodies for name in code.co_names}
        aliases = {
            node.asname: node.name
            for node in self.walk_nodes()
            if isinstance(node, ast.alias) and node.asname
        }
        for node in self.walk_nodes():
            match node:
                case ast.Call(func=ast.Name(id="getattr" | "vars"), args=[target, *_]):
                    name = aliases.get(ast.unparse(target), ast.unparse(target))
                    names.add(f"{name.rpartition('.')[2]}.*")
        return names | set(aliases.values())

    @cached_property
    def name_uses(self) -> set[tuple[str, bool]]:
        """Each name or attribute that is loaded, and whether it is then part of a path that is written."""
        nodes = list(self.walk_nodes())
        targets = [_get_write_target(node) for node in nodes if isinstance(node, ast.Call)]
        written_nodes = {node for target in targets if target for node in ast.walk(target)}
        conditions = {node.test for node in nodes if isinstance(node, ast.If)}
        return {
            (node.id if isinstance(node, ast.Name) else node.attr, node in written_nodes)
            for node in nodes
            if isinstance(node, ast.Name | ast.Attribute)
            and isinstance(node.ctx, ast.Load)
            and node not in conditions
        }

    def list_strings(self, name: str) -> list[str]:
        """Return the string literals that the global `name` is computed from, also through other globals."""
        names = [name]
        strings = []
        for current_name in names:
            for node in ast.walk(self.declarations.get(current_name, ast.Pass())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    strings.append(node.value)
                elif isinstance(node, ast.Name) and node.id not in names:
                    names.append(node.id)
        return strings


def list_output_names(sources: list[Source]) -> set[str]:
    """Return the globals and attributes that `sources` use only as the path of a file to write."""
    uses = {use for source in sources for use in source.name_uses}
    return {name for name, _ in uses if (name, False) not in uses}


def _get_write_target(call: ast.Call) -> ast.expr | None:
    match call:
        case ast.Call(func=ast.Attribute(attr="write_text" | "write_bytes" | "mkdir", value=target)):
            return target
        case (
            ast.Call(func=ast.Name(id="open"), args=[target, ast.Constant(value=str(mode)), *_])
            | ast.Call(
                func=ast.Attribute(attr="open", value=target), args=[ast.Constant(value=str(mode)), *_]
            )
        ) if re.fullmatch("[awx][bt]?", mode):
            return target
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if WRITE_FUNCTION.fullmatch(name):
            index = 1 if name == "save_file" or ast.unparse(call.func) == "torch.save" else 0
            return call.args[index] if index < len(call.args) else None
    return None


def get_declarations(body: list[ast.stmt]) -> dict[str, ast.AST]:
    """Return the last unconditional definition of each name, or the expression that is assigned to it."""
    declarations: dict[str, ast.AST] = {}
    for node in body:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                declarations[node.name] = node
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                declarations[name] = value
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = zip(targets, values, strict=False)
                declarations |= {target.id: value for target, value in pairs if isinstance(target, ast.Name)}
            case ast.Assign():
                declarations |= {name.id: node.value for name in node.targets if isinstance(name, ast.Name)}
    return declarations
