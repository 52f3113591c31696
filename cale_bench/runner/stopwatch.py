"""Times the stages of one grid for run.json."""

from time import perf_counter

from cale_bench.runner.session import ModelSession
from cale_bench.store.schema import TimingsRecord


class GridStopwatch:
    """Starts with the fit. Time that is spent loading a model is counted separately from both stages."""

    def __init__(self, session: ModelSession) -> None:
        self._session = session
        self._initial_load_seconds = session.load_seconds
        self._fit_start = self._fit_end = self._read_clock()

    def mark_fit_end(self) -> None:
        self._fit_end = self._read_clock()

    def get_timings(self) -> TimingsRecord:
        return TimingsRecord(
            grid_load_seconds=self._session.load_seconds - self._initial_load_seconds,
            grid_fit_seconds=self._fit_end - self._fit_start,
            grid_test_seconds=self._read_clock() - self._fit_end,
        )

    def _read_clock(self) -> float:
        return perf_counter() - self._session.load_seconds
