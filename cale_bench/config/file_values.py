"""Interprets the values in YAML files: literal prompts, and the overrides that an experiment sets."""

from dataclasses import dataclass, field
from typing import Any, cast

from omegaconf import MISSING

from cale_bench.config.interpolation import Node, escape_interpolations
from cale_bench.config.keys import PROMPT_KEYS, Overrides, add_override, get_group
from cale_bench.config.overrides import flatten_node, format_sweep, format_value, quote_text
from cale_bench.config.registry import GROUPS, OUTPUT_GROUPS
from cale_bench.config.unsupported import is_hydra_key
from cale_bench.utils.errors import BenchError

SWEEP_PREFIX = "hydra.sweeper.params."


def _read_prompt(text: str) -> str:
    """In a prompt in YAML, both ${ and its escaped form mean the characters ${."""
    return text.replace("\\${", "${")


def escape_literal_text(group: str, node: Node) -> Node:
    """Return the content of a file of `group`, such that OmegaConf finds no interpolation in its text."""
    if group in OUTPUT_GROUPS:  # their values become overrides, which are resolved later
        return cast(Node, escape_interpolations(node))
    prompts = {
        key: escape_interpolations(_read_prompt(value))
        for key, value in node.items()
        if f"{group}.{key}" in PROMPT_KEYS and isinstance(value, str)
    }
    return node | prompts


@dataclass
class FileOverrides:
    """The values that files other than the selected components' files set. They apply as overrides."""

    known_keys: set[str]  # any other top-level key is a user-defined variable
    _values: Overrides = field(default_factory=dict)
    _sweep_parameters: Overrides = field(default_factory=dict)

    def add_node(self, node: Node, origin: str) -> None:
        """Add the leaves of `node`. `origin` is the config path of its file, for error messages."""
        for key, value in flatten_node(node):
            group = get_group(key)
            if key.endswith("._target_") and group in GROUPS:
                raise BenchError(
                    f"{origin} sets {key}. Define that in {group}/NAME.yaml, and select it by name."
                )
            if key.startswith(SWEEP_PREFIX):
                text = "" if key.startswith(f"{SWEEP_PREFIX}~") else format_value(value)
                add_override(self._sweep_parameters, key.removeprefix(SWEEP_PREFIX), text, origin)
            elif value != MISSING or (key not in self._values and group not in GROUPS):
                add_override(self._values, key, self._format_value(key, value), origin)

    def discard_node(self, node: Node) -> None:
        """Drop the values that `node`, which is later in the defaults list, replaces."""
        for key, value in flatten_node(node):
            if value != MISSING:
                self._values.pop(key, None)

    def merge_layers(self) -> Overrides:
        return self._values | self._sweep_parameters

    def _format_value(self, key: str, value: Any) -> str:
        if key in (*GROUPS, "seed"):
            return format_sweep(value)
        if not isinstance(value, str):
            return format_value(value)
        is_variable = get_group(key) not in self.known_keys and not is_hydra_key(key)
        if is_variable and ("," in value or value.startswith(("[", "{"))):
            return quote_text(value)
        return _read_prompt(value) if key in PROMPT_KEYS else value
