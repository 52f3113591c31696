"""Builds figures: plans their grids, measures their charts, and writes their files.

`build_figures` runs all the stages. The command calls `build_figure_grids`, `plan_figures` and
`run_figure_plans` itself, so that it can stop after the first and print each figure when it is complete.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cale_bench.config.composer import Composer
from cale_bench.config.experiments import enter_input_directory
from cale_bench.config.grids import build_grids, check_common_settings
from cale_bench.config.keys import get_group
from cale_bench.config.output_names import get_output_name, write_and_log_snapshot
from cale_bench.config.snapshot_writer import list_command_settings
from cale_bench.figures.plotting.chart import Chart
from cale_bench.figures.plotting.saving import save_chart
from cale_bench.figures.spec import FigureSpec, load_figure_specs
from cale_bench.report.staleness import FigureManifest, ModelRevision
from cale_bench.runner.pipeline import plan_grids
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.spec import Grid
from cale_bench.utils.errors import BenchError
from cale_bench.versioning.snapshot import ignore_state_changes


@dataclass(frozen=True)
class FigureGrids:
    spec: FigureSpec
    grids: list[Grid]


@dataclass(frozen=True)
class FigurePlan:
    spec: FigureSpec
    grid_plans: list[GridPlan]


@dataclass(frozen=True)
class FigureResult:
    chart: Chart
    paths: list[Path]  # the image and CSV files in the results directory


def build_figures(composer: Composer) -> list[FigureResult]:
    """Build and write each figure that `figure=` names in `composer`. Progress is logged to stderr."""
    with ignore_state_changes(), enter_input_directory(composer):
        return list(run_figure_plans(composer, plan_figures(build_figure_grids(composer))))


def build_figure_grids(composer: Composer) -> list[FigureGrids]:
    """Return the grids of each figure that `figure=` names. Raise BenchError if `dry_run` is set."""
    figures = [FigureGrids(spec, _build_spec_grids(composer, spec)) for spec in load_figure_specs(composer)]
    grids = [grid for figure in figures for grid in figure.grids]
    check_common_settings(grids)
    if grids[0].command.dry_run:
        raise BenchError(
            "dry_run counts the work of a table or a run, and not of a figure. Try a small limit=."
        )
    return figures


def plan_figures(figures: list[FigureGrids]) -> list[FigurePlan]:
    """Plan each figure's grids and check that it can be drawn, without loading weights."""
    figure_plans = []
    for figure in figures:
        grid_plans = plan_grids(figure.grids)
        try:
            figure.spec.figure.validate_plans(grid_plans)
        except BenchError as error:
            raise BenchError(f"figure={figure.spec.name} {error}") from error
        figure_plans.append(FigurePlan(figure.spec, grid_plans))
    return figure_plans


def run_figure_plans(composer: Composer, figure_plans: list[FigurePlan]) -> Iterator[FigureResult]:
    """Yield each figure once its files are written."""
    output_names = [_get_figure_output_name(composer, figure_plan) for figure_plan in figure_plans]
    grid_plans = [grid_plan for figure_plan in figure_plans for grid_plan in figure_plan.grid_plans]
    write_and_log_snapshot([composer], grid_plans)
    for output_name, figure_plan in zip(output_names, figure_plans, strict=True):
        chart = _build_chart(figure_plan)
        results_directory = grid_plans[0].grid.command.results_directory
        store_directory = Path(figure_plan.grid_plans[0].grid.settings.out).expanduser()
        manifest = FigureManifest.from_models(map(_get_model_revision, figure_plan.grid_plans))
        yield FigureResult(
            chart, save_chart(chart, output_name, results_directory, store_directory, manifest)
        )


def _build_spec_grids(composer: Composer, spec: FigureSpec) -> list[Grid]:
    grids = [grid for overrides in spec.run_overrides for grid in build_grids(composer, overrides)]
    if not spec.cell_names:
        return grids
    cell_names = [*spec.cell_names, grids[0].settings.against]
    return [replace(grid, cells=[cell for cell in grid.cells if cell.name in cell_names]) for grid in grids]


def _get_figure_output_name(composer: Composer, figure_plan: FigurePlan) -> str:
    """Return the file stem. It omits any `figure.KEY` that only another figure of the command has."""
    spec = figure_plan.spec
    settings = {
        key: text
        for key, text in list_command_settings(composer).items()
        if key in spec.figure_keys or get_group(key) != "figure"
    }
    return get_output_name(spec.name, settings, figure_plan.grid_plans, composer, spec.user_definition)


def _build_chart(figure_plan: FigurePlan) -> Chart:
    """Measure the chart in this process, or in a cluster job if `cluster=` is set."""
    spec = figure_plan.spec
    if not figure_plan.grid_plans[0].grid.cluster:
        return spec.figure.build_chart(figure_plan.grid_plans)
    from cale_bench.cluster.pipeline import call_on_cluster

    return call_on_cluster(f"figure {spec.name}", spec.figure.build_chart, figure_plan.grid_plans)


def _get_model_revision(plan: GridPlan) -> ModelRevision:
    model = plan.grid.model
    return ModelRevision(
        name=model.name,
        path=model.value.path,
        requested_revision=model.overrides.get("revision"),
        revision=plan.checkpoint.files.version,
        working_directory=str(Path.cwd()),
    )
