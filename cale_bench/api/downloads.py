"""Lists the models, datasets and scorers that a run, table or figure needs for offline use."""

from collections.abc import Callable, Iterator

from cale_bench.config.cells import CellResolver, ResolvedCell
from cale_bench.config.composer import Composer
from cale_bench.config.grids import pin_model, resolve_amateurs, resolve_default, resolve_fit_dataset
from cale_bench.figures.spec import load_figure_specs
from cale_bench.runner.download import list_download_steps
from cale_bench.runner.spec import ComponentConfig
from cale_bench.tables.expansion import build_table_grids
from cale_bench.tasks.base import Task

type DownloadSteps = dict[str, Callable[[], object]]


def list_downloads(composer: Composer, command_type: str) -> DownloadSteps:
    """Return the function that downloads each item, by name. `command_type` is "run", "table" or "figure".

    The models and datasets that the command names come first, followed by amateur models and fit datasets.
    """
    resolver = CellResolver(composer)
    requested_steps: DownloadSteps = {}
    dependency_steps: DownloadSteps = {}
    for cell in _iterate_cells(resolver, command_type):
        data_path = cell.root.run.data_path
        models = [pin_model(composer, cell.components["model"])] if "model" in cell.components else []
        datasets = [cell.components["dataset"]] if "dataset" in cell.components else []
        requested_steps |= list_download_steps(models, datasets, data_path)
        fit_datasets = _list_fit_datasets(resolver, cell)
        amateurs = list(resolve_amateurs(resolver, cell).values())
        dependency_steps |= list_download_steps(amateurs, fit_datasets, data_path)
    return requested_steps | {
        name: step for name, step in dependency_steps.items() if name not in requested_steps
    }


def _iterate_cells(resolver: CellResolver, command_type: str) -> Iterator[ResolvedCell]:
    """Yield the command's cells and their baseline cells."""
    composer = resolver.composer
    if command_type == "table":
        for table in build_table_grids(composer):
            yield from table.resolved_cells
        return
    run_overrides = [composer.overrides]
    if command_type == "figure":
        run_overrides = [
            overrides for spec in load_figure_specs(composer) for overrides in spec.run_overrides
        ]
    for overrides in run_overrides:
        yield from resolver.resolve_cells(overrides)
        yield from resolver.resolve_cells(overrides | composer.get_baseline_names(overrides), strict=False)


def _list_fit_datasets(resolver: CellResolver, cell: ResolvedCell) -> list[ComponentConfig[Task]]:
    """Return the datasets that the cell's components are fitted on.

    The dataset for layer selection is included for every method, because a later command may select a layer.
    """
    fit_datasets = []
    if "dataset" in cell.components:
        fit_dataset = resolve_fit_dataset(resolver, cell)
        if fit_dataset:
            fit_datasets.append(fit_dataset)
    for group in "method", "decoder":
        if external_dataset := cell.components[group].value.get_fit_inputs().external_dataset:
            fit_datasets.append(resolve_default(resolver, cell, "dataset", external_dataset.name))
    return fit_datasets
