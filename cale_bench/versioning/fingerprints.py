"""Hashes Python objects by value, so that equal objects get equal fingerprints in any process."""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any
from weakref import ref

from cale_bench.versioning.sources import (
    Namespace,
    get_namespace,
    get_source,
    is_script_namespace,
    is_user_namespace,
)

CachedFunction = type(cache(len))
# The device is not part of a cache key, and a login node does not choose the same one as its jobs.
DEVICE_NAME = re.compile(r"cpu|mps|cuda(:\d+)?")
# By id. Cleared for each command, because a write through `.data` or numpy does not change `_version`.
tensor_digests: dict[int, tuple[ref[Any], int, list[str]]] = {}


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def get_class_attributes(cls: type) -> dict[str, Any]:
    """Return `vars(cls)` without what the interpreter, `abc` or `dataclass` generated."""

    def is_generated(name: str, value: object) -> bool:
        if not is_dunder(name):
            return name == "_abc_impl"
        if not isinstance(value, FunctionType) or name.startswith("__annotate"):
            return True
        is_library = not (is_user_namespace(value.__globals__) or is_script_namespace(value.__globals__))
        return is_library or value.__code__.co_filename == "<string>"

    return {name: value for name, value in vars(cls).items() if not is_generated(name, value)}


def unwrap_function(value: Any) -> Any:
    """Remove descriptors and library decorators, such as `property` and `torch.no_grad()`."""
    while True:
        if isinstance(value, property) and value.fset is None:
            value = value.fget
        elif isinstance(value, cached_property):
            value = value.func
        elif isinstance(value, staticmethod | classmethod | CachedFunction) or (
            isinstance(value, FunctionType)
            and hasattr(value, "__wrapped__")
            and not (is_user_namespace(value.__globals__) or is_script_namespace(value.__globals__))
        ):
            value = value.__wrapped__
        else:
            return value


class Fingerprinter:
    """Computes fingerprints, and collects in `namespaces` the user's modules that the objects refer to."""

    def __init__(self, *, sort_dicts: bool = False) -> None:
        self.namespaces: dict[int, Namespace] = {}
        self._sort_dicts = sort_dicts
        self._results: dict[int, tuple[object, str]] = {}  # holds each object, so that its id is not reused

    def hash_value(self, value: Any) -> str:
        """Return the text of a scalar, or the SHA-256 of the description of any other `value`."""
        if type(value) is str:
            return "device" if DEVICE_NAME.fullmatch(value) else ascii(value)
        if type(value) is int:
            return hex(value)  # repr has a limit on the digit count
        if value is None or type(value) in (bool, float, complex):
            return repr(value)
        if id(value) not in self._results:
            self._results[id(value)] = value, "cycle"
            parts = [type(value).__qualname__]
            with suppress(Exception):  # a lock, an open file or a generator has no readable value
                parts += self._describe_value(value)
            self._results[id(value)] = value, hashlib.sha256(ascii(parts).encode()).hexdigest()
        return self._results[id(value)][1]

    def _hash_values(self, values: Iterable[object]) -> list[str]:
        return [self.hash_value(value) for value in values]

    def _describe_value(self, value: Any) -> list[str]:
        if value is os.environ or isinstance(value, logging.Logger | logging.Handler):
            return []
        if isinstance(value, bytes | bytearray):
            return [hashlib.sha256(value).hexdigest()]
        if type(value) in (list, tuple):
            return self._hash_values(value)
        if isinstance(value, set | frozenset):
            return sorted(self._hash_values(value))
        if type(value) in (dict, MappingProxyType):
            items = [f"{self.hash_value(key)}:{self.hash_value(item)}" for key, item in value.items()]
            return sorted(items) if self._sort_dicts else items
        function = unwrap_function(value)
        if function is not value:
            return [self.hash_value(function)]
        match value:
            case ModuleType():
                self._add_namespace(get_namespace(value))
                return [value.__name__]
            case type():
                return self._describe_class(value)
            case FunctionType():
                return self._describe_function(value)
            case CodeType():
                signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames
                body = value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
                return self._hash_values((signature, body, value.co_freevars))
            case CellType():
                return [self.hash_value(value.cell_contents)]
            case property():
                return self._hash_values((value.fget, value.fset))
            case Enum():
                return self._hash_values((type(value), value.name, value.value))
        return self._describe_array(value) or self._describe_instance(value)

    def _add_namespace(self, namespace: Namespace) -> bool:
        """Collect `namespace` if it is the user's, and return whether it is."""
        if is_user_namespace(namespace):
            self.namespaces[id(namespace)] = namespace
        return id(namespace) in self.namespaces

    def _describe_class(self, cls: type) -> list[str]:
        parts = [cls.__module__, cls.__qualname__]
        namespace = get_namespace(sys.modules.get(cls.__module__))
        if self._add_namespace(namespace) or is_script_namespace(namespace):
            parts += self._hash_values((cls.__bases__, sorted(get_class_attributes(cls).items())))
        return parts

    def _describe_function(self, function: FunctionType) -> list[str]:
        code = function.__code__
        namespace = function.__globals__
        parts = [str(namespace.get("__name__")), code.co_qualname]
        if self._add_namespace(namespace):
            # Bytecode depends on the Python version, so it is hashed only if the source does not match it.
            if code in get_source(namespace).code_objects:
                parts.append(str(code.co_firstlineno))
            if code not in get_source(namespace).code_objects or code.co_name == "<lambda>":
                parts.append(self.hash_value(code))
        elif is_script_namespace(namespace):
            global_values = {name: namespace[name] for name in _list_names(code) if name in namespace}
            parts += self._hash_values((code, global_values))
        elif "<locals>" not in code.co_qualname:
            return parts
        state = function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)
        return parts + self._hash_values(state)

    def _describe_array(self, value: Any) -> list[str] | None:
        """Describe a tensor, a numpy array or a torch device. Return None for any other `value`."""
        torch = sys.modules.get("torch")
        numpy = sys.modules.get("numpy")
        if torch and isinstance(value, torch.device):
            return ["device"]
        if torch and isinstance(value, torch.Tensor):
            if value.is_inference():  # it has no `_version`
                return _describe_tensor(value)
            reference, version, _ = tensor_digests.get(id(value), (None, None, None))
            if not reference or version != value._version or reference() is not value:
                tensor_digests[id(value)] = ref(value), value._version, _describe_tensor(value)
            return tensor_digests[id(value)][2]
        if numpy and type(value) in (numpy.ndarray, numpy.memmap):
            if value.dtype.hasobject:
                return self._hash_values((value.shape, value.tolist()))
            content = numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8)
            return [str(value.dtype), str(value.shape), hashlib.sha256(content).hexdigest()]
        return None

    def _describe_instance(self, value: Any) -> list[str]:
        """Describe what `pickle` would save, or else the instance's attributes."""
        if isinstance(value, re.Pattern):
            return self._hash_values((value.pattern, value.flags))
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self._hash_values((type(value), getattr(value, "__dict__", None)))
        if isinstance(reduced, str):  # the name of a global
            return [str(getattr(value, "__module__", "")), reduced]
        items = [list(iterator or ()) for iterator in reduced[3:5]]
        return self._hash_values((type(value), *reduced[:3], items))


def _describe_tensor(value: Any) -> list[str]:
    torch = sys.modules["torch"]
    tensor = value.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat_tensor = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
    content = flat_tensor.view(torch.uint8).numpy()  # numpy has no bfloat16
    return [str(value.dtype), str(tuple(value.shape)), hashlib.sha256(content).hexdigest()]


def _list_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested_code = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for constant in nested_code for name in _list_names(constant))]
