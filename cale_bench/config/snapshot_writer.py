"""Writes the experiment file that reruns a command."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from cale_bench.config.composer import Composer
from cale_bench.config.environment import RecordedInputs
from cale_bench.config.keys import DATA_VARIABLE, DELETED, Overrides, is_execution_key, is_literal_key
from cale_bench.config.overrides import format_value, parse_scalar, quote_item
from cale_bench.config.registry import OUTPUT_GROUPS
from cale_bench.config.snapshot import SNAPSHOT_FORMAT, SNAPSHOT_KEY, ModelPin, Snapshot
from cale_bench.config.snapshot_files import KeyFilter
from cale_bench.core.component import is_user_class
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.spec import Grid
from cale_bench.runner.splits import get_validation_size
from cale_bench.store.run import sanitize_path_component
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import remove_temp_files, write_atomically
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.locking import hold_lock
from cale_bench.utils.progress import log_status
from cale_bench.utils.redaction import redact_record

HEADER = "# @package _global_\n# To run this again: cale-bench +experiment=PATH_OF_THIS_FILE\n"


def write_snapshot(composers: Sequence[Composer], plans: Sequence[GridPlan]) -> Path:
    """Write OUT/experiments/NAME.yaml. Its name has a digest, so it replaces no other command's file.

    Several `composers` are the values of one command's sweep over the user's groups.
    """
    grids = [plan.grid for plan in plans]
    snapshot = _create_snapshot(composers, plans)
    text = HEADER + _format_snapshot(snapshot)
    names = [composers[0].overrides[group] for group in OUTPUT_GROUPS if group in composers[0].overrides]
    stem = "_".join(map(sanitize_path_component, [*(names or [grids[0].dataset.name]), grids[0].model.name]))
    paths = [
        Path(out).expanduser() / "experiments" / f"{stem}-{compute_digest(text)[:8]}.yaml"
        for out in dict.fromkeys(grid.settings.out for grid in grids)
    ]
    for path in paths:
        if not path.is_file():
            with hold_lock(path.parent):
                remove_temp_files(path.parent)
                write_atomically(path, text)
    if earlier_snapshot := composers[0].snapshot:
        _warn_about_changed_models(earlier_snapshot, snapshot)
    return paths[0]


def _create_snapshot(composers: Sequence[Composer], plans: Sequence[GridPlan]) -> Snapshot:
    grids = [plan.grid for plan in plans]
    key_filter = KeyFilter(composers)
    inputs = RecordedInputs()
    overrides = _merge_group_overrides(composers) | key_filter.filter_overrides(
        composers[0].explicit_overrides
    )
    for composer in composers:
        inputs.variables |= composer.environment.recorded_inputs.variables
        inputs.time = inputs.time or composer.environment.recorded_inputs.time
    if inputs.variables.get(DATA_VARIABLE) is None:  # a rerun may use any copy of the upstream data
        inputs.variables.pop(DATA_VARIABLE, None)
    first_composer = composers[0]
    has_user_code = any(
        is_user_class(type(config.value)) for grid in grids for _, config in grid.list_components()
    )
    has_relative_path = any(grid.list_relative_paths() for grid in grids)
    import_paths = [
        *(first_composer.snapshot.import_paths if first_composer.snapshot else []),
        *map(str, first_composer.search_path.user_directories),
    ]
    return Snapshot(
        format=SNAPSHOT_FORMAT,
        release=version("cale-bench"),
        models=_list_model_pins(first_composer.snapshot, plans),
        defaults={key: text for key, text in _get_sampling_settings(grids).items() if key not in overrides},
        config_name=first_composer.loader.primary_config,
        files=key_filter.filter_files(),
        inputs=inputs,
        working_directory=str(Path.cwd()) if has_user_code or has_relative_path else None,
        import_paths=list(dict.fromkeys(import_paths)) if has_user_code else [],
        overrides=overrides,
    )


def _merge_group_overrides(composers: Sequence[Composer]) -> Overrides:
    """Return the command's sweep over the user's groups."""
    overrides = {}
    for key, text in composers[0].group_overrides.items():
        if key not in composers[0].file_group_keys:
            names = dict.fromkeys(composer.group_overrides[key] for composer in composers)
            overrides[key] = text if len(names) == 1 else ",".join(map(quote_item, names))
    return overrides


def _format_snapshot(snapshot: Snapshot) -> str:
    content: dict[str, Any] = {}
    for key, text in (snapshot.overrides | snapshot.defaults).items():
        content |= {f"~{key}": None} if text.startswith(DELETED) else {key: parse_scalar(text)}
    section = {key: value for key, value in asdict(snapshot).items() if value not in (None, [])}
    del section["overrides"]
    section["files"] = {
        config_path: {key: value for key, value in file.items() if value or key == "content"}
        for config_path, file in section["files"].items()
    }
    content[SNAPSHOT_KEY] = section
    return yaml.safe_dump(
        redact_record(content), sort_keys=False, allow_unicode=True, default_flow_style=None, width=110
    )


def list_command_settings(composer: Composer, defaults: Overrides | None = None) -> Overrides:
    """Return `defaults` and the command's settings as a table's notes and file name show them."""
    key_filter = KeyFilter([composer])
    hidden_keys = composer.overrides.keys() - key_filter.filter_overrides(composer.overrides).keys()
    settings = {}
    for key, text in ((defaults or {}) | composer.overrides).items():
        if key in hidden_keys and not is_execution_key(key):
            continue
        settings[key] = "deleted" if text == DELETED else text
        if not (is_literal_key(key) or is_execution_key(key)):
            with suppress(BenchError):  # it is overridden in every cell, or is an existing path
                settings[key] = composer.interpolator.substitute_constants(key, settings[key])
    return settings


def _get_sampling_settings(grids: Sequence[Grid]) -> Overrides:
    """Return each of `seed`, `limit` and `validation` that has the same value in all `grids`."""
    values_by_key: dict[str, set[int | None]] = {
        "seed": {grid.settings.seed for grid in grids},
        "limit": {grid.settings.limit for grid in grids},
        "validation": {get_validation_size(grid.settings) for grid in grids},
    }
    return {key: format_value(values.pop()) for key, values in values_by_key.items() if len(values) == 1}


def _list_model_pins(earlier_snapshot: Snapshot | None, plans: Sequence[GridPlan]) -> list[ModelPin]:
    earlier_pins = earlier_snapshot.models if earlier_snapshot else []
    requested_revisions = {(pin.path, pin.commit): pin.revision for pin in earlier_pins}
    pins: list[ModelPin] = []
    for plan in plans:
        amateurs = [
            (plan.grid.amateurs[name], checkpoint) for name, checkpoint in plan.amateur_checkpoints.items()
        ]
        for model_config, checkpoint in (plan.grid.model, plan.checkpoint), *amateurs:
            model = model_config.value
            files = checkpoint.files
            revision = requested_revisions.get((model.path, model.revision), model.revision)
            commit = files.directory.name if files.is_on_hub else None
            pin = ModelPin(model.path, revision, commit, files.version, checkpoint.dtype)
            # `pin_model` takes the dtype of the first pin, which must be the dtype that `auto` resolved to.
            if model.dtype == "auto" and model_config is plan.grid.model:
                pins.insert(0, pin)
            else:
                pins.append(pin)
    return sorted(dict.fromkeys(pins), key=lambda pin: pin.path)


def _warn_about_changed_models(earlier_snapshot: Snapshot, snapshot: Snapshot) -> None:
    versions = {(pin.path, pin.revision): pin.version for pin in earlier_snapshot.models}
    for pin in snapshot.models:
        if versions.get((pin.path, pin.revision), pin.version) != pin.version:
            log_status(
                f"warning: the files of {pin.path} have changed since the experiment file was written."
            )
