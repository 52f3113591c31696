"""Selects what a snapshot stores of a command's overrides and YAML files."""

import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cale_bench.config.compose import GENERATED_ROOT
from cale_bench.config.composer import ROOT_KEYS, Composer
from cale_bench.config.file_values import SWEEP_PREFIX
from cale_bench.config.interpolation import Node, references_key
from cale_bench.config.keys import Overrides, get_group, is_execution_key
from cale_bench.config.overrides import flatten_node
from cale_bench.config.registry import OUTPUT_GROUPS
from cale_bench.config.yaml_source import ConfigFile


class KeyFilter:
    """Omits execution settings and the user's variables, unless a setting that is kept references them.

    Execution settings are specific to one machine, and both may contain a secret.
    """

    def __init__(self, composers: Sequence[Composer]) -> None:
        """Several `composers` are the values of one command's sweep over the user's groups."""
        self._composers = composers
        self._required_values: list[Any] = []
        optional_leaves = []
        for key, value, is_optional in self._iterate_leaves():
            if is_optional:
                optional_leaves.append((key, value))
            else:
                self._required_values.append(value)
        while leaves := [leaf for leaf in optional_leaves if references_key(self._required_values, leaf[0])]:
            self._required_values += [value for _, value in leaves]
            optional_leaves = [leaf for leaf in optional_leaves if leaf not in leaves]

    def _iterate_files(self) -> Iterator[tuple[str, ConfigFile, str]]:
        """Yield each file that was loaded, with its config path and its package."""
        loaders = [composer.loader for composer in self._composers]
        packages = ChainMap(*(loader.packages for loader in loaders))
        for config_path, file in sorted(ChainMap(*(loader.source.files for loader in loaders)).items()):
            package = packages.get(config_path, config_path.rpartition("/")[0])
            if config_path != GENERATED_ROOT and package != "cluster":
                yield config_path, file, package

    def _iterate_leaves(self) -> Iterator[tuple[str, Any, bool]]:
        """Yield (key, value, is_optional) for each explicit override and each leaf of a loaded file."""
        for key, text in self._composers[0].explicit_overrides.items():
            yield key, text, self._is_optional(key, "")
        for _, file, package in self._iterate_files():
            for name, value in flatten_node(file.content):
                key = _get_full_key(name, package)
                yield key, value, name != "defaults" and self._is_optional(key, package)

    def _is_optional(self, key: str, package: str) -> bool:
        if is_execution_key(key):
            return package != "model"  # a large model's own file has `gpus`
        is_setting = get_group(key) in (*ROOT_KEYS, "hydra") or self._composers[0].is_user_group(key)
        return not is_setting and package not in OUTPUT_GROUPS

    def _is_kept(self, key: str, package: str) -> bool:
        return not self._is_optional(key, package) or references_key(self._required_values, key)

    def filter_overrides(self, overrides: Overrides) -> Overrides:
        return {key: text for key, text in overrides.items() if self._is_kept(key, "")}

    def filter_files(self) -> dict[str, ConfigFile]:
        """Return the files to store. A built-in `_target_` is omitted, so that its class can be moved."""
        files = {}
        for config_path, file, package in self._iterate_files():
            omitted_names = ("defaults", "_target_") if file.is_built_in else ("defaults",)
            values = {name: value for name, value in file.content.items() if name not in omitted_names}
            content = self._filter_node(values, "", package)
            if "defaults" in file.content:
                entries = [entry for entry in file.content["defaults"] if not _selects_cluster(entry)]
                content = {"defaults": entries} | content
            files[config_path] = replace(file, content=content)
        return files

    def _filter_node(self, node: Node, prefix: str, package: str) -> Node:
        content = {}
        for name, value in node.items():
            if isinstance(value, dict) and value:
                if kept_values := self._filter_node(value, f"{prefix}{name}.", package):
                    content[name] = kept_values
            elif self._is_kept(_get_full_key(f"{prefix}{name}", package), package):
                content[name] = value
        return content


def _get_full_key(name: str, package: str) -> str:
    """Return the key on the command line of the dotted `name` in a file of `package`."""
    key = name if package in ("", *OUTPUT_GROUPS) else f"{package}.{name}"
    return key.removeprefix(SWEEP_PREFIX).lstrip("+~")


def _selects_cluster(entry: Any) -> bool:
    keys = entry if isinstance(entry, dict) else [entry]
    return any(re.match(r"((override|optional) )*/?cluster($|[/@])", str(key)) for key in keys)
