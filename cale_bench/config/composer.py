"""Applies a command's overrides to its YAML files, for runs, tables, figures and the API."""

import os
from collections.abc import Mapping

from cale_bench.config.compose import Composition, ConfigLoader, Selection
from cale_bench.config.instantiate import ComponentNode, get_annotations
from cale_bench.config.interpolation import Interpolator, Node, escape_text
from cale_bench.config.keys import DELETED, Overrides, get_group
from cale_bench.config.overrides import flatten_node, format_value, parse_names
from cale_bench.config.registry import (
    CELL_GROUPS,
    GROUPS,
    OUTPUT_GROUPS,
    PATH_PRESETS,
    SearchPath,
)
from cale_bench.config.snapshot import Snapshot
from cale_bench.core.settings import CommandSettings, RunSettings
from cale_bench.store.run import split_cell_name
from cale_bench.utils.errors import BenchError

type Instances = Mapping[str, Mapping[str, object]]  # a caller's objects, by group and name

FIT_ANNOTATIONS = {"fit.dataset": str | None, "fit.metric": str | None}
# The settings of conf/config.yaml.
ROOT_ANNOTATIONS = get_annotations(RunSettings) | get_annotations(CommandSettings) | FIT_ANNOTATIONS
ROOT_KEYS = {*GROUPS, *map(get_group, ROOT_ANNOTATIONS)}


class Composer:
    """Composes the config of one command.

    `explicit_overrides` come from the command line or the API. `overrides` holds all the command's settings:
    the values that its files set, updated with `explicit_overrides`.
    """

    def __init__(
        self,
        explicit_overrides: Overrides,
        search_path: SearchPath = SearchPath(),  # noqa: B008 - it is frozen
        instances: Instances | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self.search_path = search_path
        self.snapshot = snapshot
        self.loader = ConfigLoader(
            search_path, snapshot.files if snapshot else {}, snapshot.inputs if snapshot else None
        )
        self.environment = self.loader.environment
        self.interpolator = Interpolator(self.environment)
        self._instances = instances or {}
        self._components: dict[str, ComponentNode] = {}
        self._config_names: dict[tuple[str, str], str] = {}
        self.group_overrides = {
            key: text for key, text in explicit_overrides.items() if self.is_user_group(key)
        }
        self.explicit_overrides = {
            key: text for key, text in explicit_overrides.items() if key not in self.group_overrides
        }
        self._defaults_list_names: Overrides = {}  # by group
        self.inherited_overrides: Overrides = {}  # what the primary config and the experiment set
        self.overrides: Overrides = {}
        self.mandatory_groups: set[str] = set()
        # The user's groups that files select outside their defaults lists. See experiments.py.
        self.pending_group_overrides: Overrides = {}
        self.file_group_keys: set[str] = set()
        self._compose_root()

    def is_user_group(self, key: str) -> bool:
        return is_user_group(self.loader, key)

    def is_built_in(self, group: str, name: str) -> bool:
        """A path or a hub id counts as built in, since a built-in file configures it."""
        return self.loader.source.get_file(f"{group}/{self.loader.find_config_name(group, name)}").is_built_in

    def _compose_root(self) -> None:
        groups = [group for group in GROUPS if group in self.explicit_overrides]
        selection = self._find_config_names(
            {group: self.list_names(group, self.explicit_overrides)[0] for group in groups}
        )
        extra_selection: Selection = {}
        for key, text in self.group_overrides.items():
            group = key.partition("@")[0]
            extra_selection[key] = (
                None if text.startswith(DELETED) else self.loader.find_config_name(group, text)
            )
        self.loader.declare_groups(selection, extra_selection)
        composition = self.loader.compose_names(selection)
        self._defaults_list_names = {
            group: name
            for group, name in composition.names.items()
            if group not in selection
            and (name != self.loader.default_names[group] or group in composition.overridden_groups)
        }
        self.mandatory_groups = composition.mandatory_groups
        for key, text in composition.overrides.items():
            if not self.is_user_group(key):
                self.inherited_overrides[key] = text
            elif key not in self.group_overrides:
                self.pending_group_overrides[key] = text
        self.overrides = self._defaults_list_names | self.inherited_overrides
        for key, text in self.explicit_overrides.items():
            if text.startswith(DELETED):
                self._apply_deletion(key, text.removeprefix(DELETED), selection)
            else:
                self.overrides[key] = text

    def _apply_deletion(self, key: str, expected_text: str, selection: Selection) -> None:
        """Apply `~key`, which removes the experiment's value, or else the value in the component's file.

        `expected_text` is the value in `~key=value`, which must equal the current value.
        """
        if expected_text:
            original = self.loader.compose_names(
                {group: name for group, name in selection.items() if group != key}
            )
            values = dict(flatten_node(self.loader.root_defaults | original.nodes)) | original.names
            actual_text = original.overrides.get(key, format_value(values.get(key)))
            if actual_text != expected_text:
                raise BenchError(f"cannot delete {key}={expected_text}, because its value is {actual_text}.")
        removed_keys = [name for name in self.overrides if f"{name}.".startswith(f"{key}.")]
        for name in removed_keys:
            del self.overrides[name]
        if key in CELL_GROUPS or not (removed_keys or key in OUTPUT_GROUPS):
            self.overrides[key] = DELETED

    def list_names(self, group: str, overrides: Overrides) -> list[str | None]:
        """Return the names that `overrides` select for `group`, or else its default, which may be None."""
        text = overrides.get(group, DELETED)
        if text.startswith(DELETED) or (text == "null" and not self.loader.default_names[group]):
            return [self.loader.default_names[group]]
        if not os.path.lexists(text):
            text = self.interpolator.substitute_constants(group, text)
        options = self._list_glob_options(group, overrides[group]) if "glob" in text else set()
        return list(parse_names(group, text, options))

    def _list_glob_options(self, group: str, text: str) -> set[str]:
        """Return the names that glob() matches against. A rerun excludes those added after the first run."""
        names = self.loader.source.list_names(group) - {PATH_PRESETS.get(group)}
        if self.snapshot and text in (
            self.snapshot.overrides.get(group),
            self.inherited_overrides.get(group),
        ):
            return {name for name in names if f"{group}/{name}" in self.snapshot.files}
        return names

    def list_selections(self, overrides: Overrides) -> dict[str, list[str | None]]:
        """Return the names of each group, except those that the defaults lists decide for each cell."""
        selections = {}
        for group in CELL_GROUPS:
            is_unchanged = overrides.get(group) == self._defaults_list_names.get(group)
            if not is_unchanged or group in self.explicit_overrides or group in self.inherited_overrides:
                selections[group] = self.list_names(group, overrides)
        return selections

    def _find_config_names(self, names: Mapping[str, str | None]) -> Selection:
        """Return the config name of each of `names`. A caller's instance has none, and is omitted."""
        selection: Selection = {}
        for group, name in names.items():
            if name is None:
                selection[group] = None
            elif name not in self._instances.get(group, {}):
                if (group, name) not in self._config_names:
                    self._config_names[group, name] = self.loader.find_config_name(group, name)
                selection[group] = self._config_names[group, name]
        return selection

    def compose_cell(
        self, names: Mapping[str, str | None], overrides: Overrides
    ) -> tuple[dict[str, ComponentNode], Overrides]:
        """Return the components of `names` by group, and `overrides` with what their files set."""
        composition = self.loader.compose_names(self._find_config_names(names))
        unselected_groups = {"method", "decoder"} - names.keys() - composition.names.keys()
        if unselected_groups:
            default_names = {group: self.loader.default_names[group] for group in unselected_groups}
            return self.compose_cell({**names, **default_names}, overrides)
        components = {}
        for group in CELL_GROUPS:
            if name := names.get(group, composition.names.get(group)):
                components[group] = self._get_component(group, name, composition)
        # A file that only some names include may set other values than those in `inherited_overrides`.
        cell_overrides = {
            key: text
            for key, text in composition.overrides.items()
            if key in overrides or not (key in self.inherited_overrides or self.is_user_group(key))
        }
        for key, text in overrides.items():
            if key in self.explicit_overrides or text != self.inherited_overrides.get(key):
                cell_overrides[key] = text
        return components, {key: text for key, text in cell_overrides.items() if key not in GROUPS}

    def _get_component(self, group: str, name: str, composition: Composition) -> ComponentNode:
        instance = self._instances.get(group, {}).get(name)
        node = composition.nodes[group] if instance is None else {}
        cache_key = repr((group, name, node))
        if cache_key not in self._components:
            is_path = instance is None and composition.names[group] != name
            if is_path:
                node = node | {"path": self._escape_path(name)}
            self._components[cache_key] = ComponentNode(group, name, node, instance, is_path)
        return self._components[cache_key]

    def _escape_path(self, path: str) -> str:
        """Escape each ${ in `path`. If `path` does not exist as written, keep references to settings."""
        if os.path.lexists(path):
            return escape_text(path)
        return escape_text(path, keep_keys=[*ROOT_KEYS, *map(get_group, self.overrides)])

    def _select_first_names(self) -> Selection:
        return {group: names[0] for group, names in self.list_selections(self.overrides).items()}

    def get_component(self, group: str, name: str) -> ComponentNode:
        return self.compose_cell(self._select_first_names() | {group: name}, {})[0][group]

    def get_output_node(self, group: str, name: str) -> Node:
        """Return the content of a table's or figure's file, after its defaults list."""
        assert group in OUTPUT_GROUPS
        selection = self._find_config_names(self._select_first_names() | {group: name})
        return self.loader.compose_names(selection).nodes[group]

    def get_baseline_names(self, overrides: Overrides) -> dict[str, str]:
        """Return the method and the decoder of `against`."""
        text = overrides.get("against", DELETED)
        text = self.loader.root_defaults["against"] if text == DELETED else text
        method, decoder = split_cell_name(self.interpolator.substitute_constants("against", text))
        return {"method": method, "decoder": decoder}


def is_user_group(loader: ConfigLoader, key: str) -> bool:
    """Return whether `key` selects a user-defined config group, such as `experiment`."""
    group = key.partition("@")[0]
    is_setting = key in ROOT_KEYS or "." in group
    return not is_setting and bool(group) and loader.source.is_group(group)
