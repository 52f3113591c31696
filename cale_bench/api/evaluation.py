"""`evaluate`: runs a grid from Python, and returns its results as a DataFrame."""

import os
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import pandas as pd

from cale_bench.api.code_checks import warn_about_edited_modules
from cale_bench.api.inputs import (
    InputRows,
    PathOrName,
    format_component_override,
    format_path_or_name,
    format_setting,
    write_rows_file,
)
from cale_bench.cluster.dispatch import run_tables
from cale_bench.config import plugins
from cale_bench.config.cells import resolve_root_settings
from cale_bench.config.composer import Composer
from cale_bench.config.experiments import create_composer
from cale_bench.config.grids import build_grids
from cale_bench.config.keys import OUTPUT_KEYS, Overrides, add_override, list_output_directories
from cale_bench.config.overrides import quote_text
from cale_bench.config.registry import COMPONENT_GROUPS, OUTPUT_GROUPS, ROOT_CONFIG, SearchPath
from cale_bench.config.snapshot_writer import write_snapshot
from cale_bench.decoders.base import Decoder
from cale_bench.methods.base import Method
from cale_bench.models.settings import ModelSettings
from cale_bench.report.comparison import compare_runs
from cale_bench.report.formats.csv_format import build_result_row
from cale_bench.runner.pipeline import plan_grids
from cale_bench.runner.spec import ComponentConfig, Grid
from cale_bench.store.run import Run
from cale_bench.utils.errors import BenchError
from cale_bench.utils.warn_once import reset_warnings
from cale_bench.versioning.setting_files import exclude_outputs
from cale_bench.versioning.snapshot import ignore_state_changes

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# Settings that cannot be applied to a model that the caller has already loaded.
MODEL_LOADING_KEYS = {
    "device",
    "workers",
    "cluster",
    "model.gpus",
    "model.dtype",
    "model.path",
    "model.revision",
}


class EvaluateOptions(TypedDict, total=False):
    """The keyword options of `evaluate`. Each is the command-line setting of the same name."""

    out: PathOrName
    data_dir: PathOrName | None
    limit: int | None
    validation: int | None
    seed: int | list[int]
    split: Literal["test", "validation"]
    against: str
    device: str
    batch_tokens: int | None
    kv_gb: float | None
    workers: int | Literal["all"]
    cluster: str | None
    experiment: str


def evaluate(
    model: PathOrName | PreTrainedModel,
    dataset: PathOrName | InputRows,
    method: str | Method | Sequence[str | Method] | None = None,
    decoder: str | Decoder | Sequence[str | Decoder] | None = None,
    *,
    settings: Mapping[str, object] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    config_dir: PathOrName | None = None,
    config_path: PathOrName | None = None,
    config_name: str = ROOT_CONFIG,
    **options: Unpack[EvaluateOptions],
) -> pd.DataFrame:
    """Run and store a grid, as the command does, and return one row for each cell and metric.

    `settings` contains the dotted settings, such as {"method.layer": 10}. `tokenizer` is for a loaded model.
    If `method` or `decoder` is None, the config's value is used, which defaults to none or greedy.
    """
    setting_values = _merge_settings(settings or {}, options)
    search_path = SearchPath(_convert_path(config_dir), _convert_path(config_path), config_name)
    plugins.unload_modules(search_path.config_dir)
    reset_warnings()
    overrides = _format_overrides(setting_values)
    exclude_outputs(*list_output_directories(overrides))

    instances: dict[str, dict[str, object]] = {}
    for group, argument in ("method", method), ("decoder", decoder):
        if argument is not None:
            components = argument if isinstance(argument, list | tuple) else [argument]
            overrides[group], instances[group] = format_component_override(group, components)

    preloaded_model = None
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise BenchError(f"tokenizer= is for a loaded model, and model={model} is not one. Leave it out.")
        overrides["model"] = format_path_or_name(model)
    else:
        from cale_bench.engine.loading.preloaded import PreloadedModel

        _reject_model_loading_keys(overrides.keys())
        preloaded_model = PreloadedModel.from_hf_model(model, tokenizer)
        model_name = preloaded_model.path
        instances["model"] = {model_name: ModelSettings(path=model_name, dtype=preloaded_model.dtype)}
        overrides |= {"model": quote_text(model_name), "device": str(preloaded_model.model.device)}

    if not isinstance(dataset, str | os.PathLike):
        # The file's location depends on `out`, so the config is first composed with a placeholder dataset.
        placeholder_overrides = overrides | {"dataset": "rows.jsonl"}
        dataset = _save_rows(
            dataset, create_composer(placeholder_overrides, search_path, "evaluate", instances)
        )
    overrides["dataset"] = format_path_or_name(dataset)

    composer = create_composer(overrides, search_path, "evaluate", instances)
    _reject_command_only_keys(composer)
    if preloaded_model is not None:  # an experiment file may have added keys; `device` was set above
        _reject_model_loading_keys(composer.overrides.keys() - {"device"})
    grids = build_grids(composer)
    _reject_free_text_lists(setting_values, grids[0])
    warn_about_edited_modules(config.value for grid in grids for config in _list_evaluated_components(grid))

    with ignore_state_changes():
        plans = plan_grids([replace(grid, preloaded_model=preloaded_model) for grid in grids])
        if not any(instances.values()):  # a YAML snapshot cannot represent an instance
            write_snapshot([composer], plans)
        runs_by_table = list(run_tables(plans))
    return _build_results_frame(runs_by_table, grids[0].settings.against)


def _merge_settings(settings: Mapping[str, object], options: Mapping[str, object]) -> dict[str, object]:
    """Merge `settings` with the `options` that are not None.

    Raise BenchError for a key in `settings` that another argument would override.
    """
    explicit_options = {key: value for key, value in options.items() if value is not None}
    for key, value in settings.items():
        if key in COMPONENT_GROUPS:
            raise BenchError(f"settings has the key {key!r}. Pass it as the {key}= argument of evaluate.")
        if key in explicit_options and format_setting(explicit_options[key]) != format_setting(value):
            raise BenchError(
                f"{key} is given twice: {key}={explicit_options[key]!r}, and {value!r} in settings. "
                "Remove one."
            )
    return {**settings, **explicit_options}


def _convert_path(path: PathOrName | None) -> Path | None:
    return Path(path) if path else None


def _format_overrides(setting_values: Mapping[str, object]) -> Overrides:
    """Convert Python values to command-line text. The value of a `~key` deletion is ignored."""
    overrides: Overrides = {}
    for key, value in setting_values.items():
        add_override(overrides, key, "" if key.startswith("~") else format_setting(value))
    return overrides


def _save_rows(rows: InputRows, composer: Composer) -> Path:
    """Write `rows` to the store that `composer` selects, and return the file's path."""
    store_directory = Path(resolve_root_settings(composer)[0].run.out).expanduser()
    column_names = [text for key, text in composer.overrides.items() if key.startswith("dataset.columns.")]
    return write_rows_file(rows, store_directory, column_names)


def _reject_model_loading_keys(keys: AbstractSet[str]) -> None:
    if loading_keys := keys & MODEL_LOADING_KEYS:
        raise BenchError(f"a loaded model is used as it is. Leave out {min(loading_keys)}.")


def _reject_command_only_keys(composer: Composer) -> None:
    """Raise BenchError for a setting that only the command supports.

    `table`, `figure` and `dry_run` are also rejected if they come from an experiment file.
    """
    command_keys = composer.overrides.keys() & set(OUTPUT_GROUPS)
    if composer.overrides.get("dry_run", "false") != "false":
        command_keys.add("dry_run")
    command_keys |= composer.explicit_overrides.keys() & set(OUTPUT_KEYS)
    if command_keys:
        raise BenchError(f"{min(command_keys)} is a setting of the cale-bench command, and not of evaluate.")


def _list_evaluated_components(grid: Grid) -> list[ComponentConfig[Any]]:
    """Return the components of `Grid.list_components`, except the models and the fit dataset."""
    return [grid.dataset, *(config for cell in grid.cells for config in (cell.method, cell.decoder))]


def _reject_free_text_lists(setting_values: Mapping[str, object], grid: Grid) -> None:
    """Raise BenchError if a free-text setting is a list, because its commas would not make a sweep."""
    configs = [grid.model, *_list_evaluated_components(grid)]
    for key, value in setting_values.items():
        if isinstance(value, list) and len(value) > 1:
            joined_text = format_setting(value)
            if any(joined_text in config.overrides.values() for config in configs):
                raise BenchError(
                    f"{key} is free text, and takes one value. Call evaluate once for each value."
                )


def _build_results_frame(runs_by_table: list[list[Run]], against: str) -> pd.DataFrame:
    """Return the report's CSV rows, with each run's directory in the `folder` column."""
    records = []
    for runs in runs_by_table:
        for comparison in compare_runs(runs, against):
            for result in comparison.results:
                directory = None if result.run.record.undefined else str(result.run.directory)
                records.append(build_result_row(result) | {"folder": directory})
    return pd.DataFrame(records)
