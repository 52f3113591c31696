"""Parses the values of overrides with Hydra's grammar, and writes values in that grammar."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    ChoiceSweep,
    FloatRange,
    Glob,
    IntervalSweep,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
    Sweep,
)
from hydra.errors import HydraException

from cale_bench.config.interpolation import escape_interpolations
from cale_bench.config.keys import is_literal_key
from cale_bench.core.limits import MAX_CELLS
from cale_bench.utils.errors import BenchError, summarize_error

TUNE_PREFIX = "tune:"
_FUNCTION_CALL = re.compile(
    r"\s*(choice|range|glob|interval|sort|shuffle|tag|int|float|str|bool)\s*\(.*", re.DOTALL
)
_QUOTED_VALUES = re.compile(r"""(['"]).*|.*,\s*(['"]).*""", re.DOTALL)
_UNQUOTED_ITEM = re.compile(r"[\w./+-]+", re.ASCII)
_create_parser = cache(OverridesParser.create)


def parse_values(key: str, text: str, *, is_text: bool) -> list[Any]:
    """Return the values that `key=text` sweeps over, with their interpolations unresolved.

    For a setting that `is_text`, commas and brackets are text, and only a function call sweeps.
    """
    if is_literal_key(key) or (is_text and os.path.lexists(text)):
        return [escape_interpolations(text)]
    if _FUNCTION_CALL.fullmatch(text):
        return _expand_sweep(key, text, _parse_override(key, text))
    if text.startswith(TUNE_PREFIX) or (is_text and not text.startswith(("'", '"'))):
        return [text]
    try:
        override = _parse_override(key, text)
    except BenchError:  # `convert_value` reports the error with a better message
        return [text]
    if override.is_sweep_override():
        return [text] if is_text else _expand_sweep(key, text, override)
    return _restore_number_text([override.value()], text)


def parse_names(key: str, text: str, options: Collection[str]) -> list[str]:
    """Return the names, paths and hub ids in `key=text`. glob() selects among `options`."""
    if os.path.lexists(text):
        return [text]
    if text.startswith("["):
        raise BenchError(f"{key}={text} would merge several files into one. For a grid, use {key}=a,b.")
    if _FUNCTION_CALL.fullmatch(text) or _QUOTED_VALUES.fullmatch(text):
        names = list(map(format_value, _expand_sweep(key, text, _parse_override(key, text), options)))
    else:  # a path may contain characters that Hydra's grammar reserves
        names = [name.strip() for name in text.split(",")]
    return list(dict.fromkeys(names))


def parse_search(key: str, text: str) -> list[Any]:
    """Return the candidates of `key=tune:...`."""
    return _expand_sweep(key, text, _parse_override(key, text.removeprefix(TUNE_PREFIX)))


def _parse_override(key: str, text: str) -> Override:
    try:
        return _create_parser().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        raise BenchError(
            f"cannot parse {key}={text}: {summarize_error(error)}. Put quotes around an item that is text."
        ) from error


def _expand_sweep(
    key: str, text: str, override: Override, options: Collection[str] | None = None
) -> list[Any]:
    """Return the values of a sweep. shuffle() is ignored, because a search breaks ties by their order."""
    sweep = override.value()
    items: Iterable[Any]
    if isinstance(sweep, IntervalSweep):
        raise BenchError(f"{key}={text} needs a sampling sweeper. To search, use {key}=tune:range(a,b,step).")
    if isinstance(sweep, Glob):
        if options is None:
            raise BenchError(f"{key}={text}, but glob() selects the names of a group. Use choice(a,b).")
        items = sweep.filter(sorted(options))
    elif isinstance(sweep, RangeSweep):
        items = _iterate_range(key, text, sweep)
    elif isinstance(sweep, ChoiceSweep):
        if any(isinstance(item, Sweep | Glob) for item in sweep.list):
            raise BenchError(
                f"{key}={text} has a sweep inside another. List the values, or use one function."
            )
        items = _restore_number_text(list(map(Override._convert_value, sweep.list)), text)
    else:
        items = [sweep]
    values = list(islice(items, MAX_CELLS + 1))
    if not values:
        raise BenchError(f"{key}={text} selects no value.")
    if len(values) > MAX_CELLS:
        raise BenchError(f"{key}={text} has over {MAX_CELLS:,} values, which is the limit. Use fewer.")
    return values


def _restore_number_text(values: list[Any], text: str) -> list[Any]:
    """Replace each number by its token in `text` if that differs, so that lr${lr} gives lr1e-4."""
    tokens_by_number: dict[float, deque[str]] = defaultdict(deque)
    for token in re.split(r"[\s,()]+", text):
        with suppress(ValueError):
            tokens_by_number[float(token)].append(token)
    restored_values = []
    for value in values:
        tokens = tokens_by_number.get(value) if type(value) in (int, float) else None
        restored_values.append(parse_scalar(tokens.popleft()) if tokens else value)
    return restored_values


def parse_scalar(text: str) -> Any:
    """Return the value that `format_value` writes as `text`, which is `text` itself for 1.10 or 007."""
    for number_type in int, float:
        with suppress(ValueError):
            if re.fullmatch(r"-?[\d.]+", text) and str(number_type(text)) == text:
                return number_type(text)
    return {"true": True, "false": False, "null": None}.get(text, text)


def _iterate_range(key: str, text: str, sweep: RangeSweep) -> Iterable[Any]:
    bounds = [Decimal(str(bound)) for bound in (sweep.start, sweep.stop, sweep.step)]
    if not sweep.step or not all(bound.is_finite() for bound in bounds):
        raise BenchError(f"{key}={text}, but a range needs finite numbers and a step other than 0.")
    values = sweep.range()
    # In binary, range(0.1,0.4,0.1) has 0.30000000000000004, and range(0.7,0.8,0.1) includes its end.
    return values if isinstance(values, range) else FloatRange(*bounds)


def format_value(value: Any) -> str:
    """Return a value from YAML or Python as it is written on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(quote_item, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{quote_item(item)}" for key, item in value.items()) + "}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def format_sweep(value: Any) -> str:
    """Like `format_value`, except that a list is a sweep over its items."""
    return ",".join(map(format_value, value)) if isinstance(value, list) else format_value(value)


def quote_item(item: Any) -> str:
    """Return an item of a list or a sweep, in quotes if it needs them."""
    if isinstance(item, str) and not _UNQUOTED_ITEM.fullmatch(item):
        return quote_text(item)
    return format_value(item)


def quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def flatten_node(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of `node` with its dotted key."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten_node(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
