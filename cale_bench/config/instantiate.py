"""Instantiates a typed component from its YAML config and its overrides."""

import inspect
import math
import re
from dataclasses import MISSING, dataclass, field, replace
from functools import cached_property
from typing import Any, get_type_hints

import omegaconf

from cale_bench.config import plugins
from cale_bench.config.conversion import accepts_type, convert_search, convert_value
from cale_bench.config.interpolation import Node, escape_interpolations, has_interpolation, has_node_reference
from cale_bench.config.keys import DELETED, PROMPT_KEYS
from cale_bench.config.overrides import TUNE_PREFIX
from cale_bench.core.fitted_fields import list_setting_fields
from cale_bench.core.limits import check_trial_count
from cale_bench.core.settings import ClusterSettings
from cale_bench.decoders.base import Decoder
from cale_bench.methods.base import Method
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.spec import ComponentConfig
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError, make_unknown_name_error, summarize_error
from cale_bench.utils.number_format import format_number

type Assignments = dict[str, Any]  # one parsed value for each overridden key, without its group

_SEARCH_REFERENCE = re.compile(r"(?<!\\)\$\{(method|decoder|\.*)\.")
_BASE_CLASSES: dict[str, type] = {
    "model": ModelSettings,
    "dataset": Task,
    "method": Method,
    "decoder": Decoder,
    "cluster": ClusterSettings,
}


def get_annotations(component_type: type) -> dict[str, Any]:
    """Return the type annotation of each setting of the dataclass `component_type`."""
    hints = get_type_hints(component_type, include_extras=True)
    return {setting.name: hints[setting.name] for setting in list_setting_fields(component_type)}


@dataclass(frozen=True, eq=False)
class ComponentNode:
    """A model, dataset, method, decoder, cluster or figure, before any override."""

    group: str
    name: str
    node: Node  # its file's content, with `_target_`
    instance: object | None = None  # a caller's object, which replaces the file
    is_path: bool = False  # whether `name` is a path or a hub id, which `node` has as `path`
    _component_configs: dict[str, ComponentConfig[Any]] = field(default_factory=dict, repr=False)

    @cached_property
    def component_type(self) -> type:
        try:
            target = str(self.node.get("_target_", ""))
            component_type = plugins.import_target(target) if self.instance is None else type(self.instance)
        except (ImportError, AttributeError, ValueError, SyntaxError) as error:
            raise BenchError(
                f"{self.group}/{self.name}.yaml needs an importable _target_, as module.Class: "
                f"{summarize_error(error)}"
            ) from error
        base = _BASE_CLASSES.get(self.group, object)
        if not (isinstance(component_type, type) and issubclass(component_type, base)):
            raise BenchError(
                f"{self.group}={self.name} is not a subclass of {base.__name__}. See docs/extending.md."
            )
        _check_class(component_type)
        return component_type

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return get_annotations(self.component_type)

    @cached_property
    def file_values(self) -> Node:
        values = {key: value for key, value in self.node.items() if key != "_target_"}
        for key in values:
            if key not in self.annotations:
                raise make_unknown_name_error(
                    f"setting in {self.group}/{self.name}.yaml:", str(key), self.annotations
                )
        return values

    @cached_property
    def class_defaults(self) -> dict[str, Any]:
        if self.instance is not None:
            return {key: getattr(self.instance, key) for key in self.annotations}
        settings = list_setting_fields(self.component_type)
        return {setting.name: setting.default for setting in settings if setting.default is not MISSING}

    @cached_property
    def required_keys(self) -> list[str]:
        settings = list_setting_fields(self.component_type)
        keys = [setting.name for setting in settings if setting.default_factory is MISSING]
        return [key for key in keys if key not in self.class_defaults]

    @cached_property
    def _implicit_values(self) -> Node:
        """The name and the scalar class defaults, which interpolations can reference without a file entry."""
        scalars = {
            key: value
            for key, value in self.class_defaults.items()
            if type(value) in (str, int, float, bool, type(None))
        }
        name = self.node["path"] if self.is_path else escape_interpolations(self.name)
        return {"name": name, **escape_interpolations(scalars)}

    def get_annotation(self, key: str) -> Any | None:
        """Return the type of the value of `key`, or None if this component has no such setting."""
        setting, _, entry = key.partition(".")
        annotation = self.annotations.get(setting)
        if entry:
            return str if annotation is not None and accepts_type(annotation, dict) else None
        return annotation

    def merge_assignments(self, assignments: Assignments) -> Node:
        """Return the file's values after `assignments`, with interpolations unresolved."""
        values = dict(self.file_values)
        for key, value in assignments.items():
            setting, _, entry = key.partition(".")
            current = values.get(setting)
            if entry or isinstance(value, dict):
                entries = dict(current) if isinstance(current, dict) else {}
                entries |= {entry: value} if entry else value
                values[setting] = {name: item for name, item in entries.items() if item != DELETED}
            elif value == DELETED:
                values.pop(setting, None)
            else:
                values[setting] = value
        return values

    def create_context(self, values: Node) -> Node:
        """Return this component's node in a cell's config."""
        return self._implicit_values | values

    def instantiate_component(self, values: Node, resolved_context: Node) -> ComponentConfig[Any]:
        """Return the component for `values` from `merge_assignments`, and their `resolved_context`."""
        name = resolved_context["name"] if self.is_path else self.name
        cache_key = repr((name, values, [resolved_context[key] for key in values]))
        if cache_key not in self._component_configs:
            self._component_configs[cache_key] = self._create_component_config(name, values, resolved_context)
        return self._component_configs[cache_key]

    def _create_component_config(
        self, name: str, values: Node, resolved_context: Node
    ) -> ComponentConfig[Any]:
        settings = dict(self.class_defaults)
        tuned_values = {}
        for key, expression in values.items():
            full_key = f"{self.group}.{key}"
            value = resolved_context[key]
            if value == omegaconf.MISSING and full_key not in PROMPT_KEYS:
                raise self._create_missing_value_error(key)
            if _references_tuned_setting(expression, value):
                raise BenchError(
                    f"{full_key}={expression} references a setting that is searched with tune:, "
                    "and so has no value yet. Sweep that setting with commas."
                )
            settings[key], candidates = self._convert_setting(key, value)
            if candidates:
                tuned_values[key] = candidates
        for key in self.required_keys:
            if key not in settings:
                raise self._create_missing_value_error(key)
        check_trial_count(f"{self.group}={name}", math.prod(map(len, tuned_values.values())))

        overrides = {key: value for key, value in settings.items() if self._is_changed(key, value, values)}
        for key, candidates in tuned_values.items():
            overrides[key] = TUNE_PREFIX + ",".join(map(format_number, candidates))
        instance: Any = self.instance
        component = self.component_type(**settings) if instance is None else replace(instance, **settings)
        config: ComponentConfig[Any] = ComponentConfig(name, component, overrides, tuned_values)
        config.list_candidates()  # constructs every candidate, which validates its settings
        return config

    def _convert_setting(self, key: str, value: Any) -> tuple[Any, tuple[Any, ...]]:
        """Return the typed value and, if it is a search, all its candidates."""
        annotation = self.annotations[key]
        full_key = f"{self.group}.{key}"
        is_text = accepts_type(annotation, str) and not accepts_type(annotation, int, float)
        if isinstance(value, str) and value.startswith(TUNE_PREFIX) and not is_text:
            candidates = convert_search(full_key, value, annotation)
            return candidates[0], candidates
        return convert_value(full_key, value, annotation), ()

    def _is_changed(self, key: str, value: Any, values: Node) -> bool:
        """Return whether `value` differs from the default for this name, so that labels must show it."""
        if key not in self.file_values:
            return key not in self.class_defaults or bool(value != self.class_defaults[key])
        file_value = self.file_values[key]
        if key in values and repr(values[key]) == repr(file_value):
            return has_node_reference(file_value) and not (self.is_path and key == "path")
        if has_interpolation(file_value) or file_value == omegaconf.MISSING:
            return True
        return bool(value != self._convert_setting(key, file_value)[0])

    def _create_missing_value_error(self, key: str) -> BenchError:
        return BenchError(f"{self.group}={self.name} needs a value for {key}. Pass {self.group}.{key}=VALUE.")


def _references_tuned_setting(expression: Any, resolved_value: Any) -> bool:
    """Return whether resolving `expression` substituted the `tune:` text of a method or decoder setting."""
    if not _SEARCH_REFERENCE.search(str(expression)):
        return False
    return str(resolved_value).count(TUNE_PREFIX) > str(expression).count(TUNE_PREFIX)


def _check_class(component_type: type) -> None:
    """Raise a BenchError if the class lacks its @dataclass decorator, or is a method without `edit`."""
    name = component_type.__name__
    if inspect.get_annotations(component_type) and "__dataclass_fields__" not in vars(component_type):
        raise BenchError(f"{name} has settings, so it needs @dataclass(frozen=True, kw_only=True).")
    is_custom_method = issubclass(component_type, Method) and component_type is not Method
    if is_custom_method and getattr(component_type, "edit", None) is Method.edit:
        raise BenchError(f"{name} has no edit(self, model), so it would change nothing. Add one.")
