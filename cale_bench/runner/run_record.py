"""Builds the run.json of a cell. Reports quote its notes verbatim."""

import json
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from statistics import mode
from typing import Any

from cale_bench.core.component import is_user_class
from cale_bench.core.fitted_fields import get_setting_values
from cale_bench.runner.fitting.search import FitResult, SearchSpace
from cale_bench.runner.model_key import compute_model_key
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.spec import ComponentConfig, Grid
from cale_bench.runner.splits import get_validation_size
from cale_bench.runner.variant import BASELINE_VARIANT
from cale_bench.store.run import FORMAT_VERSION, SampleKeys, get_timestamp
from cale_bench.store.schema import (
    ConfigRecord,
    FitRecord,
    RunRecord,
    TimingsRecord,
    VersionsRecord,
    WinnerRecord,
)
from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import is_grouped_by_context
from cale_bench.utils.hashing import compute_digest


@cache
def _get_package_versions() -> dict[str, str]:
    return {name: version(name) for name in ("cale-bench", "torch", "transformers")}


def build_run_record(
    plan: GridPlan,
    search: SearchSpace,
    fits: list[FitResult],
    rows: list[Row],
    keys: SampleKeys,
    notes: list[str],
) -> RunRecord:
    """Return the record of a cell that has no samples yet. `fits` is per fold, and `keys` is per row."""
    grid = plan.grid
    cell = search.cell
    task = grid.dataset.value
    changed_settings = _get_changed_settings(grid, search)
    comparison_key = _compute_comparison_key(plan, rows, keys)
    # Rows are identified by content and models by weights, so paths and `auto` are not part of the run id.
    cell_settings = {
        key: value
        for key, value in changed_settings.items()
        if key.startswith(("method.", "decoder.", "fit."))
    }
    fit_row_ids = [fit.record.get("ids") for fit in fits] if search.requires_validation_rows else []
    winner = _build_winner_record(fits)
    if is_user_class(type(task)):
        winner.dataset_key = task.cache_key
    return RunRecord(
        format=FORMAT_VERSION,
        id=compute_digest(comparison_key, task.prompt, cell.name, cell_settings, sorted(keys), fit_row_ids),
        model=grid.model.name,
        dataset=grid.dataset.name,
        method=cell.method.name,
        decoder=cell.decoder.name,
        complete=False,
        n=len(rows),
        metrics={},
        metric_names=list(task.metrics),
        config=_build_config_record(plan, search, fits),
        dataset_revisions=plan.splits.revisions | fits[0].fold.revisions,
        changed=changed_settings,
        selection=search.layer_selection,
        as_published=plan.splits.as_published and grid.settings.split == "test",
        notes=notes + _get_template_notes(plan) + _get_fit_notes(plan, search),
        comparison=comparison_key,
        variants=sorted(set(keys.variant_keys)),
        created=get_timestamp(),
        timings=TimingsRecord(),
        versions=VersionsRecord.from_json(_get_package_versions()),
        fit=_build_fit_record(fits, rows),
        winner=winner,
    )


def _get_changed_settings(grid: Grid, search: SearchSpace) -> dict[str, Any]:
    """Return the overrides that affect the cell's results, by dotted key."""
    configs: dict[str, ComponentConfig[Any]] = {
        "model": grid.model,
        "dataset": grid.dataset,
        "method": search.cell.method,
        "decoder": search.cell.decoder,
    }
    changed_settings = {
        f"{group}.{key}": value
        for group, config in configs.items()
        for key, value in config.overrides.items()
    }
    changed_settings.pop("model.gpus", None)  # it affects no result
    if (
        (search.requires_validation_rows or search.layer_selection)
        and grid.is_fit_dataset_explicit
        and (grid.fit_dataset or grid.dataset.value.default_fit_dataset)
    ):
        changed_settings["fit.dataset"] = search.fit_dataset.name
    if search.requires_search and grid.fit_metric:
        changed_settings["fit.metric"] = grid.fit_metric
    return changed_settings


def _compute_comparison_key(plan: GridPlan, rows: list[Row], keys: SampleKeys) -> str:
    """Return a hash that is equal for the cells that a report may compare in one table."""
    task = plan.grid.dataset.value
    comparison_key = compute_digest(
        compute_model_key(plan.checkpoint, task),
        replace(task, prompt="default").cache_key,  # a prompting baseline is compared with the default prompt
        task.subset,
        sorted(keys.row_keys),
        BASELINE_VARIANT.cache_key,  # cells with another version of the baseline form a separate table
    )
    context_groups = sorted(row.group for row in rows if is_grouped_by_context(row))
    if task.scoring_key or context_groups:  # the row keys cover neither
        return compute_digest(comparison_key, task.scoring_key, context_groups)
    return comparison_key


def _build_config_record(plan: GridPlan, search: SearchSpace, fits: list[FitResult]) -> ConfigRecord:
    grid = plan.grid
    cell = search.cell
    checkpoint = plan.checkpoint
    task = grid.dataset.value
    method_settings = get_setting_values(fits[0].variant.method)
    decoder_settings = get_setting_values(fits[0].variant.decoder)
    if len(fits) > 1:  # each fold selects its own values, so the settings are recorded as requested
        method_settings |= cell.method.overrides
        if search.layer_selection:
            method_settings["layer"] = search.layer_selection
        method_settings |= dict.fromkeys(cell.method.value.get_search_grid())
        decoder_settings |= cell.decoder.overrides
    resolved_model_settings = {
        "revision": checkpoint.files.version,
        "dtype": checkpoint.dtype,
        "chat": checkpoint.uses_chat(task.is_completion),
    }
    return ConfigRecord.from_json(
        {
            "model": asdict(grid.model.value) | resolved_model_settings,
            "dataset": asdict(task),
            "method": method_settings,
            "decoder": decoder_settings,
            **asdict(grid.settings),
            "validation": get_validation_size(grid.settings),
        }
    )


def _build_fit_record(fits: list[FitResult], rows: list[Row]) -> FitRecord:
    if len(fits) == 1:
        return FitRecord.from_json(fits[0].record)
    fold_records = [
        fit.record | {"tested": [row.id for row in rows if fit.fold.is_test_row(row)]} for fit in fits
    ]
    return FitRecord.from_json({"folds": fold_records})


def _build_winner_record(fits: list[FitResult]) -> WinnerRecord:
    """Return the variant that applies the cell to new questions: the one that most folds selected."""
    variant = mode(fit.variant for fit in fits)
    fields = {"method": asdict(variant.method), "decoder": asdict(variant.decoder), "key": variant.cache_key}
    json_fields: dict[str, Any] = json.loads(json.dumps(fields))
    return WinnerRecord.from_json(json_fields | {"run_from": str(Path.cwd())})


def _get_template_notes(plan: GridPlan) -> list[str]:
    checkpoint = plan.checkpoint
    dataset = plan.grid.dataset
    if checkpoint.may_be_chat_model and not dataset.value.is_completion:
        return [
            f"{checkpoint.name} has the chat template and EOS token of a Qwen base model, so its prompts "
            "are plain. If it was tuned on that template, pass model.chat=true."
        ]
    is_free_chat = (
        checkpoint.uses_chat(dataset.value.is_completion) and dataset.overrides.get("length") == "free"
    )
    if is_free_chat and "em" in dataset.value.metrics:
        return [
            "Under a chat template, answers have free length. em rejects a sentence that contains the "
            "answer, and subspan_em accepts it."
        ]
    return []


def _get_fit_notes(plan: GridPlan, search: SearchSpace) -> list[str]:
    method = search.cell.method
    settings = plan.grid.settings
    notes = [
        f"{method.name}: {key}={getattr(method.value, key):g} is assumed; the paper gives no value."
        for key in method.value.assumed_settings
        if key not in method.overrides
    ]
    folds = plan.folds.get(search.fit_dataset.name)
    if search.requires_validation_rows and folds:
        available_count = len(folds[0].validation_rows)
        requested_count = get_validation_size(settings)
        if len(folds) == 1 and available_count < requested_count:
            notes.append(
                f"Only {available_count:,} validation rows are available, "
                f"and a fit would take {requested_count:,}."
            )
        if settings.split == "validation" and not plan.grid.fit_dataset:
            notes.append("These are the rows that the fits were chosen on, so their scores are optimistic.")
    return notes
