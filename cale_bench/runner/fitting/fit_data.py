"""The runner's implementation of `FitData`, backed by the store."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from cale_bench.core.fit import ArrayMeasurement, FitModel, Fittable, RowMeasurement
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.runner.fitting.measurement_cache import MeasurementCache
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.session import ModelSession
from cale_bench.tasks.base import Row, Task

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass
class SharedFitState:
    """What the folds of one fit have in common. A component never receives it."""

    store: ModelStore
    session: ModelSession | None  # None to read only what is stored
    task: Task
    rows_by_fold: list[Sequence[Row]]
    reduced_arrays: dict[str, list[dict[str, NDArray[Any]]]] = field(default_factory=dict)


class StoredFitData:
    """See `FitData` for the methods."""

    def __init__(self, shared_state: SharedFitState, fold_index: int) -> None:
        self._shared_state = shared_state
        self._fold_index = fold_index
        self._memoized_results: dict[Hashable, object] = {}
        self.records: dict[Fittable, dict[str, Any]] = {}  # for run.json

    @property
    def rows(self) -> Sequence[Row]:
        return self._shared_state.rows_by_fold[self._fold_index]

    @property
    def checkpoint(self) -> Checkpoint:
        return self._shared_state.store.checkpoint

    def measure_rows(
        self, name: str, measure: RowMeasurement, rows: Sequence[Row], task: Task | None = None
    ) -> list[Any]:
        state = self._shared_state
        cache = MeasurementCache(state.store, task or state.task, state.session)
        return cache.get_measurements({name: name}, rows, partial(_run_row_measurement, measure, name))[name]

    def reduce_arrays(self, measurement: ArrayMeasurement) -> dict[str, NDArray[Any]]:
        from cale_bench.runner.fitting.array_cache import load_or_reduce_arrays  # imports NumPy

        state = self._shared_state
        if measurement.name not in state.reduced_arrays:
            state.reduced_arrays[measurement.name] = load_or_reduce_arrays(
                measurement, state.task, state.rows_by_fold, state.store, state.session
            )
        return state.reduced_arrays[measurement.name][self._fold_index]

    def memoize_result[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._memoized_results:
            self._memoized_results[key] = compute()
        return cast(Result, self._memoized_results[key])

    def record_fit(self, component: Fittable, rows: Sequence[Row], note: str, **details: Any) -> None:
        self.records[component] = details | {"ids": [row.id for row in rows], "note": note}


def _run_row_measurement(
    measure: RowMeasurement, name: str, runner: FitModel, task: Task, work: Mapping[Row, Sequence[str]]
) -> Iterator[tuple[Row, str, Any]]:
    for row, value in measure(runner, task, list(work)):
        yield row, name, value
