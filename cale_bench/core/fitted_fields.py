"""Fields of a method or decoder that a fit sets. They are part of the cache key, but are not settings."""

from dataclasses import Field, asdict, field, fields
from typing import Any

_FITTED_METADATA_KEY = "learned"


def fitted_field[Value](default: Value) -> Value:
    """Declare a dataclass field that `fit` sets, and that a config cannot."""
    return field(default=default, hash=False, metadata={_FITTED_METADATA_KEY: True})


def _is_fitted(dataclass_field: Field[Any]) -> bool:
    return _FITTED_METADATA_KEY in dataclass_field.metadata


def list_setting_fields(component: Any) -> list[Field[Any]]:
    """Return the fields that a config can set. `component` is a dataclass or an instance of one."""
    return [setting for setting in fields(component) if setting.init and not _is_fitted(setting)]


def list_fitted_field_names(component: Any) -> list[str]:
    return [dataclass_field.name for dataclass_field in fields(component) if _is_fitted(dataclass_field)]


def has_fitted_fields(component: Any) -> bool:
    return bool(list_fitted_field_names(component))


def get_setting_values(component: Any) -> dict[str, Any]:
    values = asdict(component)
    return {setting.name: values[setting.name] for setting in list_setting_fields(component)}
