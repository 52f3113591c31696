"""Validates a grid and resolves its models, rows and folds, before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from cale_bench.core.fit import Fittable
from cale_bench.core.fitted_fields import has_fitted_fields
from cale_bench.core.settings import RunSettings
from cale_bench.decoders.amateur import WithAmateur
from cale_bench.decoders.base import Decoder
from cale_bench.engine.checkpoint import Checkpoint, inspect_checkpoint
from cale_bench.engine.devices.selection import resolve_device
from cale_bench.models.files import AccessDeniedError, ModelFiles
from cale_bench.models.placeholders import create_placeholder
from cale_bench.models.settings import ModelSettings
from cale_bench.models.weight_checks import check_stored_weights
from cale_bench.runner.compatibility import get_missing_context_reason, get_skip_reason
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.spec import ComponentConfig, Grid
from cale_bench.runner.splits import DatasetCache, Fold, add_external_rows, list_eligible_rows, plan_folds
from cale_bench.tasks.base import DatasetSplits, Row, Task
from cale_bench.tasks.dco.protocol import DCOTask
from cale_bench.utils.errors import BenchError
from cale_bench.utils.progress import log_status
from cale_bench.workers.placement import build_worker_environments
from cale_bench.workers.slurm_nodes import uses_gpus


@dataclass(frozen=True)
class GridPlan:
    """A validated grid, with everything that can be determined without running the model."""

    grid: Grid
    checkpoint: Checkpoint
    amateur_checkpoints: dict[str, Checkpoint]  # by the value of `decoder.amateur`
    splits: DatasetSplits
    eligible_rows: list[Row]  # the test rows before `dataset.subset` and `limit` are applied
    searches: list[SearchSpace]  # one for each cell that can run
    skipped_searches: list[tuple[SearchSpace, str]]  # the other cells, each with its skip reason
    folds: dict[str, list[Fold]]  # by the name of each dataset that some cell is fitted on

    @property
    def store(self) -> ModelStore:
        return ModelStore(self.checkpoint, self.grid.settings.out)

    @property
    def grid_directory(self) -> Path:
        return self.store.get_grid_directory(self.grid.dataset.name)


def validate_device(grid: Grid) -> None:
    """Raise BenchError unless this machine can run `grid` or, with a cluster, submit it."""
    if not grid.cluster:
        resolve_device(grid.settings.device, grid.model.value.gpus)
        build_worker_environments(grid.settings, grid.model.value.gpus)
    elif not find_spec("submitit"):
        raise BenchError("cluster= needs submitit. Run `pip install submitit`, or install the slurm extra.")


def locate_models(grids: Sequence[Grid], allow_placeholders: bool) -> dict[ModelSettings, ModelFiles]:
    """Return the files of every model and amateur of `grids`.

    One BenchError lists all unavailable models, because each access request may take a day to be granted.
    """
    model_files = {grid.model.value: grid.preloaded_model for grid in grids if grid.preloaded_model}
    models = [config.value for grid in grids for config in (grid.model, *grid.amateurs.values())]
    errors = []
    warnings = []
    for model in dict.fromkeys(models):
        if model in model_files:
            continue
        try:
            model_files[model] = ModelFiles.from_path(model.path, model.revision)
        except AccessDeniedError as error:
            placeholder = create_placeholder(model.path) if allow_placeholders else None
            if placeholder:
                model_files[model] = placeholder
                warnings.append(f"warning: {error}")
            else:
                errors.append(str(error))
        except BenchError as error:
            errors.append(str(error))
    for warning in dict.fromkeys(warnings):
        log_status(warning)
    if errors:
        raise BenchError("\n".join(dict.fromkeys(errors)))
    return model_files


def create_plan(
    grid: Grid, model_files: dict[ModelSettings, ModelFiles], dataset_cache: DatasetCache
) -> GridPlan:
    """Check the settings of `grid` against its model, and then load its datasets."""
    checkpoint = inspect_checkpoint(
        grid.model.name, grid.model.value, _get_device(grid), model_files[grid.model.value]
    )
    check_stored_weights(checkpoint.name, checkpoint.files.directory, checkpoint.depth)
    grid = grid.resolve_defaults(checkpoint)
    settings = grid.settings
    dataset = grid.dataset
    amateurs = {
        name: _inspect_amateur(name, grid, checkpoint, model_files[config.value])
        for name, config in grid.amateurs.items()
    }
    all_searches = [
        _resolve_amateurs(SearchSpace.from_cell(grid, cell, checkpoint.shape), grid, amateurs)
        for cell in grid.cells
    ]
    for search in all_searches:
        _validate_fits(search, checkpoint, amateurs)
    _validate_max_new_tokens(dataset, checkpoint)

    datasets = {dataset.name: dataset} | {
        search.fit_dataset.name: search.fit_dataset
        for search in all_searches
        if search.requires_validation_rows
    }
    splits_by_dataset = {
        name: dataset_cache.get_splits(config, settings) for name, config in datasets.items()
    }
    splits = splits_by_dataset[dataset.name]
    eligible_rows = _require_eligible_rows(dataset, splits, settings)

    searches = []
    skipped_searches = []
    for search in all_searches:
        if skip_reason := get_skip_reason(search, grid, checkpoint.shape, splits_by_dataset):
            skipped_searches.append((search, skip_reason))
        else:
            searches.append(search)

    folds = {}
    for name in {search.fit_dataset.name for search in searches if search.requires_validation_rows}:
        fit_splits = None if name == dataset.name else splits_by_dataset[name]
        folds[name] = plan_folds(dataset.name, splits, fit_splits, settings)
    scored_rows = splits.test + eligible_rows
    return GridPlan(
        grid=grid,
        checkpoint=checkpoint,
        amateur_checkpoints=amateurs,
        splits=splits,
        eligible_rows=eligible_rows,
        searches=[_attach_folds(search, folds, scored_rows, dataset_cache, settings) for search in searches],
        skipped_searches=skipped_searches,
        folds=folds,
    )


def get_amateur_name_for_fit(component: Fittable) -> str | None:
    """Return the name of the amateur that `component.fit` measures, or None if it measures the main model."""
    if component.get_fit_inputs().measures_amateur and isinstance(component, WithAmateur):
        return component.amateur
    return None


def _get_device(grid: Grid) -> str:
    """Return the `device` setting of the process that will load the model."""
    if grid.cluster:
        return "cuda" if uses_gpus(grid.cluster, grid.settings.device) else "cpu"
    return grid.settings.device


def _inspect_amateur(name: str, grid: Grid, main_checkpoint: Checkpoint, files: ModelFiles) -> Checkpoint:
    settings = replace(
        grid.amateurs[name].value, dtype=grid.model.value.dtype, gpus=main_checkpoint.max_gpu_count
    )
    amateur = inspect_checkpoint(name, settings, _get_device(grid), files)
    if amateur.vocabulary_size != main_checkpoint.vocabulary_size:
        raise BenchError(
            f"{name} has a vocabulary of {amateur.vocabulary_size:,} tokens, and {main_checkpoint.name} of "
            f"{main_checkpoint.vocabulary_size:,}. "
            "Use a decoder.amateur with the same tokenizer and vocab_size."
        )
    return amateur


def _resolve_amateurs(search: SearchSpace, grid: Grid, amateurs: dict[str, Checkpoint]) -> SearchSpace:
    """Set the name and the version of each decoder's amateur model."""

    def resolve_amateur(decoder: Decoder) -> Decoder:
        name = grid.get_amateur_name(decoder)
        if not isinstance(decoder, WithAmateur) or name not in amateurs:
            return decoder
        return replace(decoder, amateur=amateurs[name].name, amateur_version=amateurs[name].weights_key)

    return replace(search, decoders=[resolve_amateur(decoder) for decoder in search.decoders])


def _validate_fits(search: SearchSpace, checkpoint: Checkpoint, amateurs: dict[str, Checkpoint]) -> None:
    for candidates in search.methods, search.decoders:
        if not has_fitted_fields(candidates[0]):
            continue
        for component in candidates:
            if not component.get_fit_inputs().measures_amateur:
                component.validate_fit(checkpoint)
            elif amateur_name := get_amateur_name_for_fit(component):  # without one, the cell is skipped
                component.validate_fit(amateurs[amateur_name])


def _validate_max_new_tokens(dataset: ComponentConfig[Task], checkpoint: Checkpoint) -> None:
    if not isinstance(dataset.value, DCOTask):
        return
    max_new_tokens = vars(dataset.value).get("max_new_tokens", 0)  # a multiple-choice task has none
    if max_new_tokens >= checkpoint.max_sequence_length:
        raise BenchError(
            f"{dataset.name} generates up to {max_new_tokens:,} tokens, and the maximum sequence length of "
            f"{checkpoint.name} is {checkpoint.max_sequence_length:,}. "
            "Lower dataset.max_new_tokens, or use a model that supports longer sequences."
        )


def _require_eligible_rows(
    dataset: ComponentConfig[Task], splits: DatasetSplits, settings: RunSettings
) -> list[Row]:
    """Raise BenchError if there is no eligible row, or if `dataset.subset` is set and none has a context."""
    rows = list_eligible_rows(dataset.name, dataset.value, splits, settings)
    if not rows:
        raise BenchError(f"{dataset.name} has no {settings.split} rows. Check the files in data_dir.")
    if dataset.value.subset != "total":
        reason = get_missing_context_reason("dataset.subset", dataset, splits)
        if reason is not None:
            raise BenchError(reason)
    return rows


def _attach_folds(
    search: SearchSpace,
    folds_by_dataset: dict[str, list[Fold]],
    scored_rows: list[Row],
    dataset_cache: DatasetCache,
    settings: RunSettings,
) -> SearchSpace:
    """Return `search` with its folds, which include the rows of any external dataset that it is fitted on."""
    folds = folds_by_dataset[search.fit_dataset.name] if search.requires_validation_rows else search.folds
    for inputs in search.fit_inputs:
        if dataset := inputs.external_dataset:
            rows = dataset_cache.load_external_rows(dataset, settings)
            folds = [
                new_fold
                for fold in folds
                for new_fold in add_external_rows(fold, dataset.name, rows, scored_rows, settings.validation)
            ]
    return replace(search, folds=folds)
