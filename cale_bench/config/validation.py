"""Rejects the keys of overrides that match no setting, and suggests the closest valid key."""

from collections.abc import Iterable

from cale_bench.config.composer import ROOT_ANNOTATIONS, ROOT_KEYS, Composer
from cale_bench.config.conversion import accepts_type
from cale_bench.config.instantiate import ComponentNode
from cale_bench.config.interpolation import references_key
from cale_bench.config.keys import Overrides, get_group, get_setting_key
from cale_bench.config.registry import CELL_GROUPS, GROUPS
from cale_bench.config.snapshot import SNAPSHOT_KEY
from cale_bench.utils.errors import BenchError, make_unknown_name_error


def validate_keys(composer: Composer, overrides: Overrides, components: Iterable[ComponentNode]) -> None:
    """Raise a BenchError for a key that is not a setting of the run or of any of `components`."""
    raise_first_error(find_key_errors(composer, overrides, components))


def raise_first_error(errors: dict[str, BenchError]) -> None:
    if errors:
        raise next(iter(errors.values()))


def find_key_errors(
    composer: Composer, overrides: Overrides, components: Iterable[ComponentNode]
) -> dict[str, BenchError]:
    components = list(dict.fromkeys(components))
    errors = {}
    for key in overrides:
        if message := _find_key_error(composer, key, components):
            errors[key] = BenchError(message + describe_origin(composer, key))
    return errors


def _find_key_error(composer: Composer, key: str, components: list[ComponentNode]) -> str | None:
    """Return the error message for `key`, or None if it is valid."""
    group, _, setting = key.partition(".")
    if key in ROOT_ANNOTATIONS or key in GROUPS:
        return None
    if group == SNAPSHOT_KEY:
        return "a file from OUT/experiments runs only as `cale-bench +experiment=FILE`."
    if group not in CELL_GROUPS:
        if group not in ROOT_KEYS and _is_used_variable(composer, key):
            return None
        valid_keys = {*ROOT_ANNOTATIONS, *CELL_GROUPS, *composer.inherited_overrides} - {key}
        return str(make_unknown_name_error("setting", key, valid_keys))
    group_components = [component for component in components if component.group == group]
    if any(component.get_annotation(setting) for component in group_components):
        return None
    if group == "cluster" and not group_components:
        is_inherited = key in composer.inherited_overrides and key not in composer.explicit_overrides
        return None if is_inherited else f"{key} was given, and no cluster. Add cluster=slurm."
    return str(_create_unknown_key_error(key, group_components))


def _is_used_variable(composer: Composer, key: str) -> bool:
    """Return whether an interpolation references the user-defined variable `key`.

    For a command-line variable, the reference must be in this command's overrides or files. For a variable
    from a file, it may be in any of the user's files.
    """
    values: list[object] = [
        composer.overrides,
        *(file.content for file in composer.loader.source.files.values()),
    ]
    if composer.snapshot and (key in composer.snapshot.overrides or key in composer.inherited_overrides):
        return True
    if key in composer.explicit_overrides and key not in composer.inherited_overrides:
        return references_key(values, key)
    name = get_group(key)
    if composer.is_user_group(name) or references_key(values, name):
        return True
    directories = composer.search_path.user_directories
    paths = (
        path
        for directory in directories
        for pattern in ("*.yaml", "*/*.yaml")
        for path in directory.glob(pattern)
    )
    return any(references_key(path.read_bytes(), name) for path in paths)


def describe_origin(composer: Composer, key: str) -> str:
    """Return a sentence to append to an error about `key` if a file sets it, and otherwise ""."""
    if key in composer.explicit_overrides or key not in composer.overrides:
        return ""
    return f" The experiment or the primary config sets it, and '~{key}' removes it."


def list_setting_keys(components: Iterable[ComponentNode]) -> set[str]:
    return {f"{component.group}.{key}" for component in components for key in component.annotations}


def _create_unknown_key_error(key: str, components: list[ComponentNode]) -> BenchError:
    selection = f"{get_group(key)}={','.join(dict.fromkeys(component.name for component in components))}"
    known_keys = {
        f"{component.group}.{setting}" + (".NAME" if accepts_type(annotation, dict) else "")
        for component in components
        for setting, annotation in component.annotations.items()
    }
    if not known_keys:
        return BenchError(f"{selection} has no settings. Leave out {get_setting_key(key)}.")
    return make_unknown_name_error(f"setting of {selection}:", key, known_keys)
