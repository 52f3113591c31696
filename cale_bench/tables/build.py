"""Builds tables: plans their cells, runs those that are not stored, and writes every output format.

`build_tables` runs all the stages. The command calls `build_table_grids`, `plan_tables` and
`run_table_plans` itself, so that it can stop after any of them and print each table when it is complete.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from cale_bench.cluster.dispatch import fetch_scorers_and_submit
from cale_bench.config.composer import Composer
from cale_bench.config.experiments import enter_input_directory
from cale_bench.config.output_names import get_listed_settings, get_output_name, write_and_log_snapshot
from cale_bench.config.snapshot_writer import list_command_settings
from cale_bench.core.settings import CommandSettings
from cale_bench.report.formats.render import SUFFIX_BY_FORMAT, render_report
from cale_bench.report.paper_table import LAYER_METRIC, PaperTable
from cale_bench.runner.cache_status import get_cache_status
from cale_bench.runner.pipeline import plan_grids, run_plans
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.scoring import ScorerManager
from cale_bench.store.run import get_timestamp
from cale_bench.store.table_manifest import TableManifest, get_run_key
from cale_bench.tables.expansion import TableGrids, build_table_grids
from cale_bench.tables.fingerprint import compute_table_fingerprint
from cale_bench.utils.errors import BenchError, make_unknown_name_error
from cale_bench.utils.files import write_atomically
from cale_bench.utils.progress import log_status
from cale_bench.utils.redaction import redact_record
from cale_bench.versioning.snapshot import ignore_state_changes


@dataclass(frozen=True)
class TablePlan:
    table_grids: TableGrids
    grid_plans: list[GridPlan]  # one for each of `table_grids.grids`


@dataclass(frozen=True)
class TableResult:
    table: PaperTable
    paths: list[Path]  # one file for each output format; they differ only in their suffix


def build_tables(composer: Composer) -> list[TableResult]:
    """Build and write each table that `table=` names in `composer`. Progress is logged to stderr."""
    with ignore_state_changes(), enter_input_directory(composer):
        tables = build_table_grids(composer)
        if tables[0].grids[0].command.dry_run:
            raise BenchError("dry_run is a setting of the cale-bench command, and not of build_tables.")
        return list(run_table_plans(composer, plan_tables(tables)))


def plan_tables(tables: list[TableGrids]) -> list[TablePlan]:
    """Plan the grids of all `tables` together and validate their metrics, without loading weights."""
    grids = [grid for table in tables for grid in table.grids]
    remaining_plans = iter(plan_grids(grids, dry_run=grids[0].command.dry_run))
    table_plans = [TablePlan(table, list(islice(remaining_plans, len(table.grids)))) for table in tables]
    for table_plan in table_plans:
        _validate_metrics(table_plan)
    return table_plans


def list_grid_plans(table_plans: list[TablePlan]) -> list[GridPlan]:
    return [grid_plan for table_plan in table_plans for grid_plan in table_plan.grid_plans]


def run_table_plans(composer: Composer, table_plans: list[TablePlan]) -> Iterator[TableResult]:
    """Yield each table once its files are written. Scorer failures are raised after the last table."""
    grid_plans = list_grid_plans(table_plans)
    command = table_plans[0].table_grids.grids[0].command
    write_and_log_snapshot([composer], grid_plans)
    scorer_manager = fetch_scorers_and_submit(grid_plans)
    command_settings = list_command_settings(composer)
    for table_plan in table_plans:
        spec = table_plan.table_grids.spec
        fingerprint = None if spec.is_built_in else compute_table_fingerprint(spec)
        output_name = get_output_name(
            spec.output_stem, command_settings, table_plan.grid_plans, composer, fingerprint
        )
        table = _run_table(composer, table_plan, output_name, scorer_manager)
        table.manifest.save_to_store(Path(table_plan.table_grids.grids[0].settings.out).expanduser())
        yield TableResult(table, _write_table_files(table, output_name, command))
    scorer_manager.raise_failures()


def _validate_metrics(table_plan: TablePlan) -> None:
    """Raise BenchError if a column has an unknown metric. Metrics depend on the planned model."""
    for positioned_cell in table_plan.table_grids.positioned_cells:
        metric = positioned_cell.position.metric
        dataset = table_plan.grid_plans[positioned_cell.grid_index].grid.dataset
        known_metrics = [*dataset.value.metrics, LAYER_METRIC]
        # The metric of a default scorer that a setting disabled is valid, and is shown as a dash.
        default_scorers = table_plan.table_grids.default_datasets[positioned_cell.grid_index].value.scorers
        default_scorer_metrics = [name for scorer in default_scorers for name in scorer.metrics]
        if metric not in known_metrics and metric not in default_scorer_metrics:
            raise make_unknown_name_error(f"metric of {dataset.name}:", metric, known_metrics)


def _run_table(
    composer: Composer, table_plan: TablePlan, output_name: str, scorer_manager: ScorerManager
) -> PaperTable:
    """Run the cells that are not stored, and return the table with the run of each position."""
    spec = table_plan.table_grids.spec
    first_grid = table_plan.table_grids.grids[0]
    settings = redact_record(get_listed_settings(list_command_settings(composer, spec.defaults)))
    settings.pop("model", None)

    _log_cache_status(table_plan)
    runs_by_grid_id = {
        id(grid): runs
        for results in run_plans(table_plan.grid_plans, scorer_manager)
        for grid, runs in results
    }
    positions = []
    for positioned_cell in table_plan.table_grids.positioned_cells:
        grid = table_plan.grid_plans[positioned_cell.grid_index].grid
        run = runs_by_grid_id[id(grid)][grid.cells.index(positioned_cell.cell)]
        positions.append(
            replace(
                positioned_cell.position,
                model=grid.model.name,
                run=get_run_key(run),
                undefined=run.record.undefined or "",
            )
        )
    stored_runs = [run for runs in runs_by_grid_id.values() for run in runs if not run.record.undefined]
    manifest = TableManifest(
        table=spec.name,
        build=output_name,
        title=spec.title,
        models_across=spec.models_across,
        against=first_grid.settings.against,
        settings=settings,
        places=positions,
        runs=list(map(get_run_key, stored_runs)),
        created=get_timestamp(),
    )
    return PaperTable(manifest, stored_runs, manifest.against, first_grid.command.published)


def _log_cache_status(table_plan: TablePlan) -> None:
    statuses = list(map(get_cache_status, table_plan.grid_plans))
    cached_cell_count = sum(status.cached_cell_count for status in statuses)
    cell_count = sum(status.cell_count for status in statuses)
    log_status(f"{table_plan.table_grids.spec.name}: {cached_cell_count} of {cell_count} cells are stored")


def _write_table_files(table: PaperTable, output_name: str, command: CommandSettings) -> list[Path]:
    # Published values change the files but not the manifest, because `report` has its own published=.
    if command.published and not command.label:
        output_name += "_published"
    paths = []
    for output_format, suffix in SUFFIX_BY_FORMAT.items():
        path = command.results_directory / "tables" / f"{output_name}.{suffix}"
        write_atomically(path, render_report(output_format, [table]))
        paths.append(path)
    return paths
