"""Resolves ${...} with OmegaConf."""

import re
from collections.abc import Callable, Collection
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from cale_bench.config.environment import Environment
from cale_bench.config.keys import is_execution_key
from cale_bench.utils.errors import BenchError, summarize_error

type Node = dict[str, Any]  # a config in plain containers. In its strings, ${ starts an interpolation

_NODE_REFERENCE = re.compile(r"(?<!\\)\$\{[^:{}$]*(\}|\$\{)")
_CONSTANT_CALL_FORMAT = r"\$\{(?:oc\.env|oc\.decode|now):(?:[^${}]%s)*\}"
# A call that has the same value in every cell, with at most one more level of such calls inside it.
_CONSTANT_CALL = re.compile(r"(?<!\\)" + _CONSTANT_CALL_FORMAT % ("|" + _CONSTANT_CALL_FORMAT % ""))


def map_strings(function: Callable[[str], Any], value: Any) -> Any:
    """Return a copy of `value` with `function` applied to each string in it. A tuple becomes a list."""
    if isinstance(value, dict):
        return {key: map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def escape_text(text: str, keep_keys: Collection[str] = ()) -> str:
    """Escape each ${ in `text`, except where it starts a reference to one of the top-level `keep_keys`."""
    pattern = r"(\\*)\$\{"
    if keep_keys:
        alternatives = "|".join(map(re.escape, keep_keys))
        pattern += rf"(?!(?:{alternatives})[.}}])"
    return re.sub(pattern, r"\1\1\\${", text)


def escape_interpolations(value: Any) -> Any:
    """Escape every string in `value`, so that OmegaConf resolves the result to `value`."""
    return map_strings(escape_text, value)


def has_interpolation(value: Any) -> bool:
    """Return whether `value` needs resolving. An escaped ${ counts, because resolving unescapes it."""
    return "${" in str(value)


def has_node_reference(value: Any) -> bool:
    """Return whether `value` depends on another setting, and so may differ between cells."""
    return bool(_NODE_REFERENCE.search(str(value)))


def references_key(value: Any, key: str) -> bool:
    """Return whether an interpolation in `value` may refer to the dotted `key`, its parent or its child."""
    expressions = " ".join(re.findall(r"\$\{[^}]*", str(value)))
    for path in re.findall(r"[\w.-]+", expressions):
        name = path.strip(".")
        if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}."):
            return True
        if path.startswith(".") and name.partition(".")[0] in key.split("."):  # a relative reference
            return True
    return False


def describe_omegaconf_error(error: Exception) -> str:
    if re.search("HydraConfig was not set|interpolation type hydra", str(error)):
        return "${hydra:...} does not apply to cale-bench. For a selected name, use ${model.name}"
    summary = summarize_error(error).rstrip(".")
    if isinstance(error, GrammarParseError):
        return summary + ". Where that is text, write ${ as \\${"
    return summary


class Interpolator:
    """Resolves interpolations against one `Environment`, and caches the results."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._results: dict[str, Any] = {}

    def resolve_keys(self, config: Node, keys: Collection[str]) -> Node:
        """Return the resolved values of the top-level `keys`. The others are resolved only if referenced."""
        return {key: self._resolve_key(config, key) for key in keys}

    def _resolve_key(self, config: Node, key: str) -> Any:
        if not has_interpolation(config[key]):
            return config[key]
        # Creating OmegaConf's nodes is slow, and most cells share the values that `key` references.
        context = _select_context(config, key)
        cache_key = repr(context)
        if cache_key not in self._results:
            try:
                with self._environment.activate_resolvers(record=not is_execution_key(key)):
                    value = OmegaConf.create(context)[key]
                    is_container = OmegaConf.is_config(value)
                    self._results[cache_key] = (
                        OmegaConf.to_container(value, resolve=True) if is_container else value
                    )
            except OmegaConfBaseException as error:
                raise BenchError(
                    f"cannot resolve {error.full_key}: {describe_omegaconf_error(error)}."
                ) from error
        return self._results[cache_key]

    def substitute_constants(self, key: str, text: str) -> str:
        """Replace each ${oc.env:...} and ${now:...} in `key=text`, whose value is needed before any cell."""

        def substitute_call(match: re.Match[str]) -> str:
            value = self._resolve_key({key: match[0]}, key)
            return "null" if value is None else str(escape_interpolations(value))

        return _CONSTANT_CALL.sub(substitute_call, text)


def _select_context(config: Node, key: str) -> Node:
    """Return the top-level `key` of `config`, followed by every key that it may reference."""
    context = {key: config[key]}
    pending_values = [config[key]]
    while pending_values:
        words = set(re.findall(r"[\w-]+", str(pending_values.pop())))
        for name in sorted(words & config.keys() - context.keys()):
            context[name] = config[name]
            if has_interpolation(config[name]):
                pending_values.append(config[name])
    return context
