"""The four stages of a run, in order: plan, fit, generate, score. Each computes only what is not stored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

from cale_bench.runner.fitting.fitted_cell import FittedCell, fit_cells
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.grid_writer import open_grid_writer
from cale_bench.runner.plan import GridPlan, create_plan, locate_models, validate_device
from cale_bench.runner.scoring import ScorerManager
from cale_bench.runner.session import ModelSession
from cale_bench.runner.spec import Grid
from cale_bench.runner.splits import DatasetCache, sample_test_rows
from cale_bench.runner.stopwatch import GridStopwatch
from cale_bench.store.run import Run
from cale_bench.tasks.base import Row
from cale_bench.utils.errors import BenchError

TableResults = list[tuple[Grid, list[Run]]]  # the grids of one table, each with a run for each of its cells


def plan_grids(grids: Sequence[Grid], *, dry_run: bool = False) -> list[GridPlan]:
    """Stage 1: validate `grids` and load their datasets. No weights are loaded.

    A cell whose method and decoder are incompatible is skipped, unless all requested cells are.
    With `dry_run`, a paper's model that the user has no access to is replaced by a placeholder.
    """
    for grid in grids:
        validate_device(grid)  # before any download
    model_files = locate_models(grids, allow_placeholders=dry_run)
    dataset_cache = DatasetCache()
    plans = [create_plan(grid, model_files, dataset_cache) for grid in grids]
    if not any(search.cell.is_requested for plan in plans for search in plan.searches):
        raise BenchError(
            next(reason for search, reason in plans[0].skipped_searches if search.cell.is_requested)
        )
    return plans


def fit_plan(plan: GridPlan, session: ModelSession | None) -> tuple[list[Row], list[FittedCell]]:
    """Stage 2: select the test rows, then fit each cell and search its settings on validation rows."""
    measurements = MeasurementCache(plan.store, plan.grid.dataset.value, session)
    rows, notes = sample_test_rows(plan.eligible_rows, measurements, plan.grid.settings)
    return rows, fit_cells(plan, rows, notes, session)


def generate_samples(
    plan: GridPlan, rows: list[Row], cells: list[FittedCell], session: ModelSession, stopwatch: GridStopwatch
) -> list[Run]:
    """Stage 3: run `cells` on their missing `rows`, and store each sample with its rule-based scores."""
    with open_grid_writer(plan, rows, cells) as writer:
        # Closed explicitly, so that its progress bar ends before an error is printed.
        with closing(writer.get_pending_work().compute_outputs(session)) as outputs:
            writer.write_outputs(outputs)
        writer.timings = stopwatch.get_timings()
    return writer.runs


def score_tables(tables: Sequence[TableResults], scorer_manager: ScorerManager) -> None:
    """Stage 4: add the metrics that need a scorer model or other files."""
    cells = [(grid.dataset.value, run) for table in tables for grid, runs in table for run in runs]
    scorer_manager.score_runs([(task, run) for task, run in cells if run.record.complete])


def run_plans(plans: Sequence[GridPlan], scorer_manager: ScorerManager) -> Iterator[TableResults]:
    """Run stages 2 to 4, one model at a time, and yield each table when it is complete."""
    for _, group in groupby(plans, lambda plan: plan.store):
        yield from _run_model_plans(list(group), scorer_manager)


def _run_model_plans(plans: list[GridPlan], scorer_manager: ScorerManager) -> Iterator[TableResults]:
    """Run the plans of one model. A table with scorers is deferred until the model's memory is freed."""
    pending_tables: dict[str, TableResults] = defaultdict(list)
    error_message = None
    with ModelSession(plans[0].checkpoint, plans[0].grid.settings, scorer_manager) as session:
        try:
            for index, plan in enumerate(plans):
                stopwatch = GridStopwatch(session)
                rows, cells = fit_plan(plan, session)
                stopwatch.mark_fit_end()
                runs = generate_samples(plan, rows, cells, session, stopwatch)

                grid = plan.grid
                pending_tables[grid.table_key].append((grid, runs))
                is_last_grid = all(later.grid.table_key != grid.table_key for later in plans[index + 1 :])
                if is_last_grid and not grid.dataset.value.scorers:
                    yield pending_tables.pop(grid.table_key)
        except BenchError as error:  # the finished tables are still scored and shown
            error_message = str(error)
    score_tables(list(pending_tables.values()), scorer_manager)
    yield from pending_tables.values()
    if error_message:
        raise BenchError(error_message)
