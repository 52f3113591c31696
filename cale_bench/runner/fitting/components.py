"""Calls `fit` on the methods and decoders of a cell, before the search over their settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cale_bench.core.fit import Fittable
from cale_bench.core.fitted_fields import has_fitted_fields
from cale_bench.runner.fitting.fit_data import SharedFitState, StoredFitData
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.plan import GridPlan, get_amateur_name_for_fit
from cale_bench.runner.session import ModelSession
from cale_bench.runner.splits import Fold
from cale_bench.tasks.base import Task
from cale_bench.utils.errors import BenchError
from cale_bench.utils.number_format import format_count


def fit_components(
    plan: GridPlan, search: SearchSpace, session: ModelSession | None
) -> list[tuple[SearchSpace, Fold]]:
    """Return `search` with fitted methods and decoders, once for each of its folds."""
    decoder_fits = fit_candidates(plan, search, search.decoders, session)
    method_fits = fit_candidates(plan, search, search.methods, session)
    fitted_searches = []
    for fold, (methods, method_records), (decoders, decoder_records) in zip(
        search.folds, method_fits, decoder_fits, strict=True
    ):
        records = method_records | decoder_records
        fitted_searches.append(
            (replace(search, methods=methods, decoders=decoders, component_fit_records=records), fold)
        )
    return fitted_searches


def fit_candidates[Component: Fittable](
    plan: GridPlan, search: SearchSpace, candidates: Sequence[Component], session: ModelSession | None
) -> list[tuple[list[Component], dict[Fittable, dict[str, Any]]]]:
    """Return the fitted `candidates` and their records, for each fold. All candidates have one class."""
    component = candidates[0]
    if not has_fitted_fields(component):
        return [(list(candidates), {}) for _ in search.folds]
    rows_by_fold = [fold.get_fit_rows(component.get_fit_inputs()) for fold in search.folds]
    _validate_row_count(component, min(map(len, rows_by_fold)))
    store = plan.store
    if amateur_name := get_amateur_name_for_fit(component):
        store = ModelStore(plan.amateur_checkpoints[amateur_name], store.output_directory)
        if session is not None:
            session = session.amateur_sessions[amateur_name]
    shared_state = SharedFitState(store, session, get_fit_task(search, component), rows_by_fold)
    fits = []
    for fold_index in range(len(search.folds)):
        data = StoredFitData(shared_state, fold_index)
        fits.append(([candidate.fit(data) for candidate in candidates], data.records))
    return fits


def get_fit_task(search: SearchSpace, component: Fittable) -> Task:
    """Return the task of the rows that `component` is fitted on."""
    dataset = component.get_fit_inputs().external_dataset
    return dataset.create_task() if dataset else search.fit_dataset.value


def _validate_row_count(component: Fittable, row_count: int) -> None:
    dataset = component.get_fit_inputs().external_dataset
    if dataset and row_count < dataset.min_row_count:
        raise BenchError(
            f"{type(component).__name__} has {format_count(row_count, 'question')} to fit on, and needs "
            f"{dataset.min_row_count}. Raise validation=."
        )
