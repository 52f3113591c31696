"""Expands a command's sweeps into cells, and resolves each cell's interpolations."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from omegaconf import MISSING

from cale_bench.config.composer import FIT_ANNOTATIONS, ROOT_ANNOTATIONS, ROOT_KEYS, Composer
from cale_bench.config.conversion import accepts_type, convert_value
from cale_bench.config.instantiate import ComponentNode, get_annotations
from cale_bench.config.interpolation import Node, escape_interpolations, has_interpolation
from cale_bench.config.keys import DELETED, Overrides, get_group, is_literal_key
from cale_bench.config.overrides import flatten_node, parse_values
from cale_bench.config.registry import CELL_GROUPS
from cale_bench.config.validation import find_key_errors, raise_first_error
from cale_bench.core.limits import check_cell_count, check_trial_count
from cale_bench.core.settings import CommandSettings, RunSettings
from cale_bench.runner.spec import ComponentConfig
from cale_bench.utils.errors import BenchError
from cale_bench.versioning.setting_files import exclude_outputs

ROOT = ""  # the section of the keys that belong to no group
# A grid lists its cells in this order, with the last section changing fastest.
_SECTIONS = ("model", "dataset", ROOT, "method", "decoder", "cluster")
_ROOT_NODE_KEYS = list(dict.fromkeys(map(get_group, ROOT_ANNOTATIONS)))
_RUN_KEYS = list(get_annotations(RunSettings))
_COMMAND_KEYS = list(get_annotations(CommandSettings))

type Axes = dict[str, list[Any]]  # the values that each key sweeps over


@dataclass(frozen=True)
class RootSettings:
    """The typed values of the keys in conf/config.yaml, which belong to no group."""

    run: RunSettings
    command: CommandSettings
    fit_dataset: str | None
    fit_metric: str | None


@dataclass(frozen=True)
class ResolvedCell:
    """One cell with its interpolations resolved.

    `components` omits a group with no selected name, such as the dataset of `download model=gpt2`.
    """

    components: dict[str, ComponentConfig[Any]]  # by group
    root: RootSettings
    names: dict[str, str | None]  # as selected, before any interpolation
    overrides: Overrides  # the argument of `resolve_cells`
    config: Node = field(repr=False)  # with its interpolations unresolved
    resolved: Node = field(repr=False)


@dataclass(frozen=True)
class _Template:
    """One name for each group, and the values that its settings sweep over."""

    components: dict[str, ComponentNode]
    overrides: Overrides

    @cached_property
    def axes(self) -> dict[str, Axes]:
        """The axes by section. A group's key applies only to a component that has that setting."""
        axes: dict[str, Axes] = {section: {} for section in (ROOT, *self.components)}
        for key, text in self.overrides.items():
            group, _, setting = key.partition(".")
            if key in ROOT_ANNOTATIONS or group not in ROOT_KEYS:
                axes[ROOT][key] = _parse_axis(key, text, ROOT_ANNOTATIONS.get(key))
            elif group in self.components:
                annotation = self.components[group].get_annotation(setting)
                if annotation:
                    axes[group][setting] = _parse_axis(key, text, annotation)
        return axes

    def count_cells(self) -> int:
        return math.prod(len(values) for axes in self.axes.values() for values in axes.values())


def _parse_axis(key: str, text: str, annotation: Any | None) -> list[Any]:
    """Return the values that `key=text` sweeps over. `annotation` is None for a user-defined variable."""
    if text == DELETED:
        return [DELETED]
    return parse_values(key, text, is_text=accepts_type(annotation, str))


def _iterate_assignments(axes: Axes) -> Iterator[dict[str, Any]]:
    for values in product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


class CellResolver:
    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        self._root_settings: dict[str, RootSettings] = {}

    def resolve_cells(self, overrides: Overrides, *, strict: bool = True) -> list[ResolvedCell]:
        """Return the cells of `overrides` in grid order. `overrides` must derive from `composer.overrides`.

        A key that applies to no component raises a BenchError if `strict`, and is ignored otherwise.
        """
        if strict:
            raise_first_error(self.find_key_errors(overrides))
        ranked_cells = [
            ranked_cell
            for name_indices, template in self._create_templates(overrides)
            for ranked_cell in self._expand_template(template, name_indices, overrides)
        ]
        return [cell for _, cell in sorted(ranked_cells, key=lambda ranked_cell: ranked_cell[0])]

    def _create_templates(self, overrides: Overrides) -> list[tuple[dict[str, int], _Template]]:
        """Return each combination of names, with the index of each name in its group's sweep."""
        selections = self.composer.list_selections(overrides)
        check_cell_count(math.prod(map(len, selections.values())))
        templates: list[tuple[dict[str, int], _Template]] = []
        cell_count = 0
        for indexed_names in product(*map(enumerate, selections.values())):
            pairs = dict(zip(selections, indexed_names, strict=True))
            names = {group: name for group, (_, name) in pairs.items()}
            template = _Template(*self.composer.compose_cell(names, overrides))
            templates.append(({group: index for group, (index, _) in pairs.items()}, template))
            cell_count += template.count_cells()
            check_cell_count(cell_count)
        return templates

    def count_cells(self, overrides: Overrides) -> int:
        return sum(template.count_cells() for _, template in self._create_templates(overrides))

    def find_key_errors(self, overrides: Overrides) -> dict[str, BenchError]:
        """Return an error for each key that is not a setting of any cell or of the baseline."""
        templates = [template for _, template in self._create_templates(overrides)]
        if groups := sorted(self.composer.mandatory_groups - overrides.keys()):
            raise BenchError(f"the config leaves {groups[0]} as ???. Pass {groups[0]}=NAME.")
        components = [component for template in templates for component in template.components.values()]
        names = _get_names(templates[0]) | self.composer.get_baseline_names(overrides)
        components += self.composer.compose_cell(names, overrides)[0].values()
        all_overrides = {key: text for template in templates for key, text in template.overrides.items()}
        return find_key_errors(self.composer, all_overrides, components)

    def _expand_template(
        self, template: _Template, name_indices: dict[str, int], overrides: Overrides
    ) -> Iterator[tuple[list[tuple[int, int]], ResolvedCell]]:
        """Yield each cell with its rank in the grid."""
        variants = _list_variants(template)
        variants[ROOT] = list(map(self._create_root_node, _iterate_assignments(template.axes[ROOT])))
        variants = {section: variants[section] for section in _SECTIONS if section in variants}
        for indexed_nodes in product(*map(enumerate, variants.values())):
            indices, nodes = zip(*indexed_nodes, strict=True)
            values = dict(zip(variants, nodes, strict=True))
            config = values[ROOT] | _create_contexts(template, values)
            resolved = self.composer.interpolator.resolve_keys(
                config, [*_ROOT_NODE_KEYS, *template.components]
            )
            cell = ResolvedCell(
                components=self._instantiate_components(template, values, resolved),
                root=self._create_root_settings(resolved),
                names=_get_names(template),
                overrides=overrides,
                config=config,
                resolved=resolved,
            )
            rank = [
                (name_indices.get(section, 0), index)
                for section, index in zip(variants, indices, strict=True)
            ]
            yield rank, cell

    def resolve_names(
        self, cell: ResolvedCell, names: Mapping[str, str], *, apply_overrides: bool
    ) -> list[dict[str, ComponentConfig[Any]]]:
        """Resolve other `names` against the settings of `cell`, such as its baseline or amateur model."""
        components, overrides = self.composer.compose_cell(cell.names | dict(names), cell.overrides)
        components = {group: components[group] for group in names}
        return self.resolve_components(cell, components, overrides if apply_overrides else {})

    def resolve_components(
        self, cell: ResolvedCell, components: dict[str, ComponentNode], overrides: Overrides
    ) -> list[dict[str, ComponentConfig[Any]]]:
        """Return `components` under each value that `overrides` sweep over, resolved in `cell`."""
        template = _Template(components, overrides)
        variants = _list_variants(template)
        results = []
        for nodes in product(*variants.values()):
            values = dict(zip(variants, nodes, strict=True))
            contexts = _create_contexts(template, values)
            config = contexts
            if has_interpolation(contexts):
                config = cell.config | escape_interpolations(cell.resolved) | contexts
            resolved = self.composer.interpolator.resolve_keys(config, components)
            results.append(self._instantiate_components(template, values, resolved))
        return results

    def _instantiate_components(
        self, template: _Template, values: dict[str, Node], resolved: Node
    ) -> dict[str, ComponentConfig[Any]]:
        component_configs = {
            group: component.instantiate_component(values[group], resolved[group])
            for group, component in template.components.items()
        }
        tuned_configs = [config for config in component_configs.values() if config.tuned_values]
        if tuned_configs:
            trial_count = math.prod(
                len(candidates) for config in tuned_configs for candidates in config.tuned_values.values()
            )
            check_trial_count("+".join(config.name for config in tuned_configs), trial_count)
        return component_configs

    def _create_root_node(self, assignments: dict[str, Any]) -> Node:
        """Return conf/config.yaml after `assignments`. Deleting a key gives null if it can be null."""
        leaves = dict(flatten_node(self.composer.loader.root_defaults))
        for key, value in assignments.items():
            if value != DELETED:
                leaves[key] = value
            elif accepts_type(ROOT_ANNOTATIONS.get(key), type(None)):
                leaves[key] = None
        root: Node = {}
        for key, value in leaves.items():
            *parents, leaf_name = key.split(".")
            node = root
            for parent in parents:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {}
                node = node[parent]
            node[leaf_name] = value
        return root

    def _create_root_settings(self, resolved: Node) -> RootSettings:
        root = {key: resolved[key] for key in _ROOT_NODE_KEYS}
        cache_key = repr(root)
        if cache_key not in self._root_settings:
            leaves = root | {key: root["fit"][key.partition(".")[2]] for key in FIT_ANNOTATIONS}
            values = {}
            for key, annotation in ROOT_ANNOTATIONS.items():
                if leaves[key] == MISSING:
                    raise BenchError(f"{key} needs a value. Pass {key}=VALUE.")
                values[key] = convert_value(key, leaves[key], annotation)
            if self.composer.snapshot:
                values |= {
                    key: self.composer.snapshot.locate_output(values[key]) for key in ("out", "results")
                }
            run = RunSettings(**{key: values[key] for key in _RUN_KEYS})
            command = CommandSettings(**{key: values[key] for key in _COMMAND_KEYS})
            exclude_outputs(run.out, command.results)
            self._root_settings[cache_key] = RootSettings(
                run, command, fit_dataset=values["fit.dataset"], fit_metric=values["fit.metric"]
            )
        return self._root_settings[cache_key]


def _get_names(template: _Template) -> dict[str, str | None]:
    names = {group: component.name for group, component in template.components.items()}
    return {group: names.get(group) for group in CELL_GROUPS}


def _list_variants(template: _Template) -> dict[str, list[Node]]:
    """Return each component's values under each of its assignments."""
    return {
        group: list(map(component.merge_assignments, _iterate_assignments(template.axes[group])))
        for group, component in template.components.items()
    }


def _create_contexts(template: _Template, values: dict[str, Node]) -> Node:
    return {
        group: component.create_context(values[group]) for group, component in template.components.items()
    }


def list_interpolations(cell: ResolvedCell) -> dict[str, Any]:
    """Return the expression of each setting of `cell` that has one, by dotted key."""
    leaves = flatten_node(
        {key: cell.config[key] for key in cell.resolved if has_interpolation(cell.config[key])}
    )
    return {
        key: value
        for key, value in leaves
        if has_interpolation(str(value).replace("\\${", "")) and not is_literal_key(key)
    }


def resolve_root_settings(composer: Composer) -> list[RootSettings]:
    """Return each value of the settings that belong to no group, for a command that runs no grid."""
    cells = CellResolver(composer).resolve_cells(composer.overrides, strict=False)
    return list(dict.fromkeys(cell.root for cell in cells))
