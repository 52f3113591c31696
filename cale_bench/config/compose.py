"""Composes the YAML files of a selection of names.

Hydra resolves the defaults lists and OmegaConf merges the files. `hydra.compose` does the same, but it needs
a global instance, which a caller's own Hydra application may hold, and it spends 60 ms on Hydra's own config.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal import defaults_list
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cale_bench.config import plugins
from cale_bench.config.environment import Environment, RecordedInputs
from cale_bench.config.file_values import FileOverrides, escape_literal_text
from cale_bench.config.interpolation import Node, describe_omegaconf_error
from cale_bench.config.keys import Overrides
from cale_bench.config.registry import GROUPS, OUTPUT_GROUPS, PATH_PRESETS, ROOT_CONFIG, SearchPath
from cale_bench.config.yaml_source import ConfigFile, YamlSource
from cale_bench.utils.errors import BenchError, make_unknown_name_error

type Selection = dict[str, str | None]  # a name by group. None removes the group

GENERATED_ROOT = "_root_"  # includes the primary config, and the groups that it does not declare
USER_ROOT = "primary_config"  # the config path of a config.yaml in --config-path
_UNKNOWN_NAME_HINTS = {
    "model": "A hub id is written owner/name.",
    "dataset": "A file needs its suffix.",
    "table": "A table of your own is given as its YAML file.",
    "experiment": "Give the path of a YAML file, or a name in the experiment/ of --config-dir.",
}
_INTERPOLATED_NAME_HINT = "A name can use ${oc.env:...}, and only a path can reference another setting."


@dataclass(frozen=True)
class Composition:
    """The merged content of the files that one selection of names includes."""

    names: dict[str, str]  # by group
    nodes: dict[str, Node]  # by group: what the name's file and its defaults list define
    overrides: Overrides  # what any other file sets, such as an experiment
    overridden_groups: set[str]  # the groups that a defaults list selects with `override`
    mandatory_groups: set[str]  # the groups that a defaults list leaves as ???


class _Repository(ConfigRepository):
    """Hydra's config repository, with `source` as its only source and a cache of the loaded configs."""

    def __init__(self, source: YamlSource) -> None:
        super().__init__(ConfigSearchPathImpl())
        self.sources = [source]
        self._results: dict[str, ConfigResult | None] = {}

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path == GENERATED_ROOT:  # `declare_groups` modifies it between loads
            return super().load_config(config_path)
        if config_path not in self._results:
            self._results[config_path] = super().load_config(config_path)
        return self._results[config_path]


class ConfigLoader:
    """Composes selections from the files on `search_path` and a snapshot's `embedded_files`."""

    def __init__(
        self,
        search_path: SearchPath,
        embedded_files: dict[str, ConfigFile],
        stored_inputs: RecordedInputs | None = None,
    ) -> None:
        search_path.check_name_conflicts()
        for directory in search_path.user_directories:
            plugins.add_search_path(directory)
        if version.getbase() is version._UNSPECIFIED_:  # a caller's own application may have set it
            version.setbase("1.3")
        self.environment = Environment(stored_inputs or RecordedInputs())
        self.source = YamlSource(search_path, embedded_files)
        self._repository = _Repository(self.source)
        self.primary_config = self._find_primary_config(search_path)
        root_content = self.source.get_file(ROOT_CONFIG).content
        self.root_defaults = {key: value for key, value in root_content.items() if key != "defaults"}
        entries = [entry for entry in root_content["defaults"] if isinstance(entry, dict)]
        declared_names = {group: name for entry in entries for group, name in entry.items()}
        self.default_names: Selection = {group: declared_names.get(group) for group in GROUPS}
        self._extra_selection: Selection = {}
        self._compositions: dict[tuple[tuple[str, str | None], ...], Composition] = {}
        self._first_selections: dict[frozenset[str], Selection] = {}
        self._nodes: dict[str, Node] = {}
        self.packages: dict[str, str] = {}  # of the files that were composed, by config path

    def _find_primary_config(self, search_path: SearchPath) -> str:
        name = search_path.config_name.removesuffix(".yaml")
        if name == ROOT_CONFIG and search_path.config_path:
            path = search_path.config_path.resolve() / f"{name}.yaml"
            if path.is_file():
                self.source.aliases[USER_ROOT] = path
                return USER_ROOT
        if not self.source.is_config(name):
            raise BenchError(
                f"--config-name {name}: there is no {name}.yaml in --config-path or --config-dir."
            )
        return name

    def find_config_name(self, group: str, name: str) -> str:
        """Return the name of the file that configures `name`, which may be a path or a hub id."""
        if self.source.is_config(f"{group}/{name}") and not (group == "dataset" and name.endswith(".yaml")):
            return name
        path = Path(name)
        if group == "model" and ("/" in name or path.is_dir()):
            return PATH_PRESETS[group]
        if group == "dataset" and ("/" in name or path.suffix):
            return PATH_PRESETS[group]
        if group in ("table", "experiment") and path.expanduser().is_file():
            self.source.aliases[f"{group}/{name}"] = path.expanduser().absolute()
            return name
        raise self._create_unknown_name_error(group, name)

    def _create_unknown_name_error(self, group: str, name: str) -> BenchError:
        valid_names = self.source.list_names(group)
        if valid_names:
            message = str(make_unknown_name_error(group, name, valid_names))
        else:
            message = f"unknown {group} {name!r}."
        hint = _INTERPOLATED_NAME_HINT if "${" in name else _UNKNOWN_NAME_HINTS.get(group)
        return BenchError(f"{message} {hint}" if hint else message)

    def declare_groups(self, selection: Selection, extra_selection: Selection) -> None:
        """Generate the root config. Call it once, before `compose_names`.

        `extra_selection` selects user-defined groups, such as `experiment`, for every composition.
        """
        self._extra_selection = extra_selection
        defaults: list[Any] = [self.primary_config]
        self.source.files[GENERATED_ROOT] = ConfigFile({"defaults": defaults})
        declared_groups = self._find_declared_groups(selection)
        # An experiment may declare the other groups, so it is added first.
        for group in sorted(extra_selection, key=lambda group: group != "experiment"):
            if extra_selection[group] and group not in declared_groups:
                defaults.append({group: extra_selection[group]})
                declared_groups = self._find_declared_groups(selection)
        defaults[1:] = [{group: name} for group, name in extra_selection.items() if {group: name} in defaults]
        defaults[:0] = [
            {group: name} for group, name in self.default_names.items() if group not in declared_groups
        ]

    def _find_declared_groups(self, selection: Selection) -> set[str]:
        _, overrides = self._resolve_defaults(selection)
        return {*overrides.known_choices, *(key for key, entry in overrides.deletions.items() if entry.used)}

    def _resolve_defaults(self, selection: Selection) -> tuple[list[ResultDefault], defaults_list.Overrides]:
        with _convert_errors(), self.environment.activate_resolvers(record=True):
            overrides = defaults_list.Overrides(self._repository, self._create_overrides(selection))
            defaults, _ = defaults_list._create_defaults_list(
                self._repository, GENERATED_ROOT, overrides, prepend_hydra=False, skip_missing=True
            )
        return defaults, overrides

    def _create_overrides(self, selection: Selection) -> list[Override]:
        overrides = []
        for key, name in (self._extra_selection | selection).items():
            group, _, package = key.partition("@")
            override_type = OverrideType.DEL if name is None else OverrideType.CHANGE
            overrides.append(Override(override_type, group, ValueType.ELEMENT, name, package or None))
        return overrides

    def compose_names(self, selection: Selection) -> Composition:
        """Compose each name once, if the names do not affect each other. Otherwise compose the selection."""
        first_selection = self._first_selections.setdefault(frozenset(selection), selection)
        first = self._compose_selection(first_selection)
        names = dict(first.names)
        nodes = dict(first.nodes)
        for group, name in selection.items():
            if name == first_selection[group]:
                continue
            if name is None or self.source.has_interpolated_defaults:
                return self._compose_selection(selection)
            other = self._compose_selection(first_selection | {group: name})
            names[group] = name
            nodes[group] = other.nodes[group]
            expected = replace(
                first, names=first.names | {group: name}, nodes=first.nodes | {group: nodes[group]}
            )
            if other != expected or self.source.has_interpolated_defaults:
                return self._compose_selection(selection)
        return replace(first, names=names, nodes=nodes)

    def _compose_selection(self, selection: Selection) -> Composition:
        cache_key = tuple(sorted(selection.items()))
        if cache_key not in self._compositions:
            defaults, group_overrides = self._resolve_defaults(selection)
            if self._compositions:  # a group inside one name's file is absent from another's
                for key in self._extra_selection:
                    group_overrides.override_metadata.pop(key, None)
                    group_overrides.deletions.pop(key, None)
            with _convert_errors():
                group_overrides.ensure_overrides_used()
                group_overrides.ensure_deletions_used()
            self._compositions[cache_key] = self._merge_files(defaults, group_overrides)
        return self._compositions[cache_key]

    def _merge_files(
        self, defaults: list[ResultDefault], group_overrides: defaults_list.Overrides
    ) -> Composition:
        """Separate what the selected names define from what other files set, in the order of `defaults`."""
        selected_names = {group: group_overrides.known_choices.get(group) for group in GROUPS}
        names = {group: name for group, name in selected_names.items() if name and name != MISSING}
        overriding_files = {
            group: metadata.containing_config_path
            for group, metadata in group_overrides.override_metadata.items()
            if metadata.containing_config_path
        }
        subtrees = {group: _find_subtree(defaults, f"{group}/{name}") for group, name in names.items()}
        parts: dict[str, list[tuple[str, Node]]] = {group: [] for group in names}
        overrides = FileOverrides(known_keys={*self.root_defaults, *GROUPS})
        for default in defaults:
            config_path = cast(str, default.config_path)
            self.packages[config_path] = default.package or ""
            if config_path == ROOT_CONFIG:
                continue
            # `override /model: NAME` replaces a `model: NAME` in an earlier file.
            overrides.discard_node(
                {group: None for group, path in overriding_files.items() if path == config_path}
            )
            for key, value in self._get_packaged_content(config_path, self.packages[config_path]).items():
                if config_path not in subtrees.get(key, ()) or not isinstance(value, dict):
                    overrides.add_node({key: value}, config_path)
                    continue
                parts[key].append((config_path, value))
                overrides.discard_node({key: value})
        nodes = {group: self._merge_node(group, group_parts) for group, group_parts in parts.items()}
        mandatory_groups = {group for group, name in selected_names.items() if name == MISSING}
        return Composition(names, nodes, overrides.merge_layers(), set(overriding_files), mandatory_groups)

    def _get_packaged_content(self, config_path: str, package: str) -> Node:
        content = self.source.get_file(config_path).content
        node = {key: value for key, value in content.items() if key != "defaults"}
        if package == "experiment":
            raise BenchError(f"{config_path} sets nothing, unless its first line is `# @package _global_`.")
        for key in reversed(package.split(".") if package else []):
            node = {key: node}
        return node

    def _merge_node(self, group: str, parts: list[tuple[str, Node]]) -> Node:
        cache_key = repr((group, parts))
        if cache_key not in self._nodes:
            merged = OmegaConf.create()
            for config_path, part in parts:
                try:
                    merged.merge_with(escape_literal_text(group, part))
                except (OmegaConfBaseException, TypeError) as error:
                    raise BenchError(
                        f"cannot merge {config_path}: {describe_omegaconf_error(error)}."
                    ) from error
            self._nodes[cache_key] = cast(
                Node, OmegaConf.to_container(merged, resolve=group in OUTPUT_GROUPS)
            )
        return self._nodes[cache_key]


def _find_subtree(defaults: list[ResultDefault], config_path: str) -> set[str]:
    """Return `config_path` and every config that its defaults list includes, transitively."""
    subtree = {config_path}
    while children := {str(entry.config_path) for entry in defaults if entry.parent in subtree} - subtree:
        subtree |= children
    return subtree


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise the errors of Hydra and OmegaConf as a BenchError of one line."""
    try:
        yield
    except RecursionError as error:
        raise BenchError("cannot compose the config: a defaults list includes itself.") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        message = re.split(r"\n(?:Config search path|Available options)", str(error))[0]
        message = " ".join(message.replace(f"In '{GENERATED_ROOT}':", "").split())
        if not message.endswith((".", "?")):
            message += "."
        hint = ""
        if isinstance(error, MissingConfigException) and error.options:
            group, _, name = str(error.missing_cfg_file).partition("/")
            hint = f" The names are: {', '.join(error.options)}."
            if group in PATH_PRESETS and ("/" in name or "." in name):
                hint = f" Write a path or a hub id outside the defaults list, as `{group}: {name}`."
        raise BenchError(f"cannot compose the config: {message}{hint}") from error
