"""Derives the file names of tables and figures from the settings that affect their content."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from cale_bench.config.composer import Composer
from cale_bench.config.keys import DATA_VARIABLE, Overrides, is_execution_key
from cale_bench.config.snapshot_writer import write_snapshot
from cale_bench.core.fitted_fields import get_setting_values
from cale_bench.engine.devices.selection import select_default_dtype
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.spec import Grid
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.progress import log_status
from cale_bench.utils.redaction import redact_record

# A table's notes omit these and the execution settings. `get_output_name` adds those that change the content.
UNLISTED_KEYS = ("label", "table", "figure", "published", "format", "data_dir")
MAX_NAME_BYTES = 80
DIGEST_LENGTH = 8


def write_and_log_snapshot(composers: Sequence[Composer], plans: Sequence[GridPlan]) -> None:
    path = write_snapshot(composers, plans)
    log_status(f"To run this again anywhere: cale-bench {shlex.quote(f'+experiment={path}')}")


def get_listed_settings(overrides: Overrides) -> Overrides:
    return {
        key: overrides[key]
        for key in sorted(overrides)
        if key not in UNLISTED_KEYS and not is_execution_key(key)
    }


def get_output_name(
    name: str,
    overrides: Overrides,
    plans: Sequence[GridPlan],
    composer: Composer,
    user_definition: object = None,
) -> str:
    """Return a file stem that differs for any settings that change the content, unless `label` is set.

    `user_definition` is the parsed YAML file of a user's table or figure, and None for a built-in one.
    """
    grids = [plan.grid for plan in plans]
    if label := grids[0].command.label:
        return f"{name}_{label}"
    settings = get_listed_settings(overrides)
    if "data_dir" in overrides:
        settings["data_dir"] = overrides["data_dir"]
    dtype = _get_device_dependent_dtype(plans) if overrides.keys() & {"device", "cluster"} else None
    if dtype:
        settings["model.dtype"] = dtype
    sources = {
        "definition": user_definition,
        "components": _describe_user_components(grids, composer),
        "inputs": _describe_inputs(composer),
        "snapshot": (composer.snapshot.models, composer.snapshot.files) if composer.snapshot else None,
        "paths": _resolve_ambiguous_paths(grids),
    }
    return _format_name(name, settings, {key: source for key, source in sources.items() if source})


def _describe_inputs(composer: Composer) -> list[object]:
    """Return the environment variables and the time that settings read, but not the default of `data_dir`."""
    inputs = composer.environment.recorded_inputs
    variables = sorted(item for item in inputs.variables.items() if item[0] != DATA_VARIABLE)
    return [*variables, inputs.time] if inputs.time else [*variables]


def _format_name(name: str, settings: dict[str, str], sources: dict[str, object]) -> str:
    """Join `name` and `settings`. Append a digest if that loses information, or if there are `sources`."""
    public_settings = redact_record(settings)
    parts = [name]
    if model := public_settings.pop("model", None):
        parts.append(model)
    parts += [f"{key}={text}" for key, text in public_settings.items()]
    full_name = "_".join(parts)
    safe_name = re.sub(r"[^\w.,=+-]+", "_", full_name)
    is_lossless = (
        safe_name == full_name
        and len(safe_name.encode()) <= MAX_NAME_BYTES
        and not any("=" in text for text in settings.values())
    )
    if is_lossless and not sources:
        return full_name
    stem = safe_name.encode()[: MAX_NAME_BYTES - DIGEST_LENGTH - 1].decode(errors="ignore")
    # A dataclass of the user's may hold values that JSON cannot encode.
    fingerprint = compute_digest(name, settings, repr(sources)) if sources else compute_digest(name, settings)
    return f"{stem}-{fingerprint[:DIGEST_LENGTH]}"


def _get_device_dependent_dtype(plans: Sequence[GridPlan]) -> str | None:
    """Return what model.dtype=auto resolved to, if device=auto on this machine gives another dtype."""
    try:
        default_dtype = select_default_dtype("auto")
    except BenchError:  # there is a GPU, which torch cannot use
        default_dtype = select_default_dtype("cuda")
    for plan in plans:
        if plan.grid.model.value.dtype == "auto" and plan.checkpoint.dtype != default_dtype:
            return plan.checkpoint.dtype
    return None


def _describe_user_components(grids: Sequence[Grid], composer: Composer) -> list[str]:
    """Describe the models, datasets, methods and decoders that the user's YAML files define."""
    descriptions = set()
    for grid in grids:
        for group, config in grid.list_components():
            if not composer.is_built_in(group, config.name):
                settings = get_setting_values(config.value)
                if group == "model":
                    del settings["gpus"]
                path = composer.loader.source.find_file(f"{group}/{config.name}")
                descriptions.add(f"{path} {type(config.value).__qualname__} {settings} {config.tuned_values}")
    return sorted(descriptions)


def _resolve_ambiguous_paths(grids: Sequence[Grid]) -> list[str]:
    """Resolve the relative input paths, if other working directories can share the output directories."""
    output_directories = grids[0].command.results_directory, Path(grids[0].settings.out).expanduser()
    if not any(directory.is_absolute() or ".." in directory.parts for directory in output_directories):
        return []
    return sorted({os.path.realpath(path) for grid in grids for path in grid.list_relative_paths()})
