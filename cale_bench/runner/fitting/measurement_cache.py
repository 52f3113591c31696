"""A persistent cache of the per-row measurements that fits use. Each value is stored when it is computed."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cale_bench.runner.logit_lens import measure_context_divergences
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.session import MeasureFunction, ModelSession, require_session
from cale_bench.runner.variant import Variant
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import Row, Task
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.jsonl import append_record, read_records, truncate_partial_line
from cale_bench.utils.locking import hold_lock

if TYPE_CHECKING:
    from cale_bench.runner.inference import InferenceRunner


@lru_cache(maxsize=2)
def _read_measurements_by_row(path: Path, file_version: object) -> dict[str, dict[str, Any]]:
    """Return the values in `path` by row key and name.

    Every cell of a table reads the same file, so the result is cached until `file_version` changes.
    """
    values_by_row_key: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, row_key, value in read_records(path):
        values_by_row_key[row_key][sys.intern(name)] = value
    return values_by_row_key


def _get_file_version(path: Path) -> tuple[int, int] | None:
    if not path.exists():
        return None
    file_status = path.stat()
    return file_status.st_size, file_status.st_ctime_ns


def _generate_samples(
    runner: InferenceRunner, task: Task, work: Mapping[Row, Sequence[Variant]], title: str
) -> Iterator[tuple[Row, Variant, Sample]]:
    return runner.generate_samples(task, work, title)


class MeasurementCache:
    """The measurements of one model on one task: a JSONL file of `[name, row key, value]` records."""

    def __init__(self, store: ModelStore, task: Task, session: ModelSession | None) -> None:
        """Without a `session`, a request for a value that is not stored raises `CacheMissError`."""
        self.store = store
        self.task = task
        self.session = session
        self.path = store.fits_directory / f"{store.compute_protocol_key(task)}.jsonl"

    def get_scores(
        self, variants: Sequence[Variant], rows: Sequence[Row], title: str, metric: str | None = None
    ) -> dict[Variant, list[float]]:
        """Return each variant's score on each row. `metric` defaults to the task's main metric.

        A sample's other metrics are stored too. `title` starts the status line.
        """
        metric = metric or self.task.main_metric
        get_name = cache(self.get_score_name)

        def compute_scores(work: Mapping[Row, Sequence[Variant]]) -> Iterator[tuple[Row, dict[str, Any]]]:
            session = require_session(self.session)
            score_samples = session.scorer_manager.load_scorer(self.task, metric, session.settings.data_path)
            measure = partial(_generate_samples, title=title)
            for row, variant, sample in session.run_measurement(measure, self.task, work):
                scores = sample["scores"]
                if score_samples:
                    scores = scores | score_samples([sample])[0]
                yield row, {get_name(variant, name): score for name, score in scores.items()}

        names = {variant: get_name(variant, metric) for variant in variants}
        return self._get_or_compute_values(names, rows, compute_scores)

    def get_score_name(self, variant: Variant, metric: str) -> str:
        """Return the name that the scores of `variant` on `metric` are stored under."""
        if metric == self.task.metrics[0] and not self.task.scoring_key:
            return variant.cache_key  # as in release 0.1.0, which stored this metric alone
        return compute_digest(variant.cache_key, metric, self.task.scoring_key)

    def get_divergences(self, blocks: Sequence[int], rows: Sequence[Row]) -> dict[int, list[float]]:
        """Return KL(with context || without context) at each of `blocks`, for each of `rows`."""
        names = {block: f"kl-{block}" for block in blocks}
        return self.get_measurements(names, rows, measure_context_divergences)

    def get_measurements[Item: Hashable](
        self, names: dict[Item, str], rows: Sequence[Row], measure: MeasureFunction[Item]
    ) -> dict[Item, list[Any]]:
        """Return a JSON value for each item and row. `measure` computes those that are not stored.

        `names` has the name that each item is stored under.
        """

        def measure_values(work: Mapping[Row, Sequence[Item]]) -> Iterator[tuple[Row, dict[str, Any]]]:
            for row, item, value in require_session(self.session).run_measurement(measure, self.task, work):
                yield row, {names[item]: value}

        return self._get_or_compute_values(names, rows, measure_values)

    def _get_or_compute_values[Item: Hashable](
        self,
        names: dict[Item, str],
        rows: Sequence[Row],
        compute_values: Callable[[Mapping[Row, Sequence[Item]]], Iterator[tuple[Row, dict[str, Any]]]],
    ) -> dict[Item, list[Any]]:
        values, missing_items = self.read_cached_values(names, rows)
        if missing_items:
            require_session(self.session)  # before the lock, which writes a file
            with hold_lock(self.path):
                truncate_partial_line(self.path)
                # Another process may have stored values while this one waited for the lock.
                values, missing_items = self.read_cached_values(names, rows)
                if missing_items:
                    row_keys = {row: self.task.compute_row_key(row) for row in missing_items}
                    for row, new_values in compute_values(missing_items):
                        self._append_values(row_keys[row], new_values, values[row])
        return {item: [values[row][name] for row in rows] for item, name in names.items()}

    def _append_values(self, row_key: str, new_values: dict[str, Any], stored_values: dict[str, Any]) -> None:
        """Add the `new_values` that are not in `stored_values` to it, and to the file."""
        for name, value in new_values.items():
            if name not in stored_values:
                append_record(self.path, [name, row_key, value])
                stored_values[name] = value

    def read_cached_values[Item: Hashable](
        self, names: dict[Item, str], rows: Sequence[Row]
    ) -> tuple[dict[Row, dict[str, Any]], dict[Row, list[Item]]]:
        """Return each row's stored values by name, and the missing items of each row that has any."""
        values_by_row_key = _read_measurements_by_row(self.path.resolve(), _get_file_version(self.path))
        values = {row: dict(values_by_row_key.get(self.task.compute_row_key(row), {})) for row in rows}
        missing_items = {
            row: [item for item, name in names.items() if name not in row_values]
            for row, row_values in values.items()
        }
        return values, {row: items for row, items in missing_items.items() if items}
