"""Converts a setting's value to the type that its dataclass declares, with msgspec."""

import json
import math
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import msgspec

from cale_bench.config.interpolation import map_strings
from cale_bench.config.overrides import format_value, parse_search
from cale_bench.utils.errors import BenchError

_TYPE_DESCRIPTIONS = {
    int: "a whole number",
    float: "a number",
    bool: "true, false",
    NoneType: "null",
    str: "text",
    tuple: "a [list]",
    list: "a [list]",
    dict: "a {name:value} mapping",
}
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def _list_members(annotation: Any) -> tuple[Any, ...]:
    """Return the alternatives of a union in the order in which they are tried, so that 1 is not true."""
    if isinstance(annotation, TypeAliasType):
        return _list_members(annotation.__value__)
    if get_origin(annotation) not in (Union, UnionType):
        return (annotation,)
    members = [leaf for member in get_args(annotation) for leaf in _list_members(member)]
    return tuple(sorted(members, key=lambda member: {bool: 1, str: 2}.get(_get_base_type(member), 0)))


def _get_base_type(member: Any) -> Any:
    if get_origin(member) is Annotated:
        return _get_base_type(get_args(member)[0])
    return get_origin(member) or member


def accepts_type(annotation: Any, *base_types: type) -> bool:
    return any(_get_base_type(member) in base_types for member in _list_members(annotation))


def convert_value(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise a BenchError that names `key`.

    `value` is a string, or the result of parsing one with YAML or Hydra. A list becomes a hashable tuple.
    """
    members = _list_members(annotation)
    constraint = ""
    for member in members:
        if _get_base_type(member) is str and isinstance(value, dict):  # as YAML parses a bare {question}
            raise BenchError(f"{key} must be text. In YAML, put it in quotes.")
        if member is NoneType and accepts_type(annotation, str) and format_value(value) != "null":
            continue  # msgspec also takes NULL for null
        for candidate in _list_candidates(value, member):
            try:
                return _validate_json_value(key, msgspec.convert(candidate, member, strict=False))
            except (msgspec.ValidationError, ValueError) as error:
                if get_origin(member) is Annotated:
                    constraint = f" {error}."
    descriptions = ", ".join(map(_describe_type, members))
    raise BenchError(f"{key}={format_value(value)} is not valid. It takes: {descriptions}.{constraint}")


def convert_search(key: str, text: str, annotation: Any) -> tuple[Any, ...]:
    """Return the distinct candidates of `key=tune:...`."""
    numeric_members = [member for member in _list_members(annotation) if accepts_type(member, int, float)]
    if not numeric_members or not key.startswith(("method.", "decoder.")):
        raise BenchError(
            f"{key} cannot be tuned: tune: is for the numbers of a method or decoder. Use commas for a grid."
        )
    values = [convert_value(key, value, numeric_members[0]) for value in parse_search(key, text)]
    return tuple(dict.fromkeys(values))


def _list_candidates(value: Any, member: Any) -> list[Any]:
    """Return the representations of `value` to try, in order, when converting it to the type `member`."""
    if _get_base_type(member) is str:
        return [format_value(value)]
    texts = _format_scalars(value)
    if _get_base_type(member) is bool:
        return [_YAML_BOOLEANS.get(str(texts).lower(), texts)]
    return [texts, map_strings(_parse_number, texts), value]


def _format_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _format_scalars(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_format_scalars, value))
    return format_value(value)


def _parse_number(text: str) -> int | float | str:
    """Parse the numbers that msgspec rejects because JSON does, such as .5, +3 and 007."""
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(text)
    return text


def _validate_json_value(key: str, value: Any) -> Any:
    """Return `value` with its lists as tuples. Raise an error if it cannot be stored in run.json."""
    if isinstance(value, list | tuple):
        return tuple(_validate_json_value(key, item) for item in value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(value)
    try:
        json.dumps(value)
    except TypeError as error:
        raise BenchError(
            f"{key} has the type {type(value).__name__}, which run.json cannot hold. "
            "Annotate it as a number, str, bool, Literal or tuple."
        ) from error
    return value


def _describe_type(member: Any) -> str:
    if get_origin(member) is Literal:
        return ", ".join(map(format_value, get_args(member)))
    base_type = _get_base_type(member)
    return _TYPE_DESCRIPTIONS.get(base_type) or getattr(base_type, "__name__", str(base_type))
