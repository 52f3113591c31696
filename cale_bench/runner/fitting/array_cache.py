"""Runs an `ArrayMeasurement` for all folds of a fit, and stores the reduced result of each."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cale_bench.core.fit import ArrayMeasurement, FitModel
from cale_bench.runner.model_store import ModelStore
from cale_bench.runner.session import ModelSession, require_session
from cale_bench.tasks.base import Row, Task
from cale_bench.utils.files import remove_temp_files, write_atomically
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.locking import hold_lock
from cale_bench.utils.number_format import format_count
from cale_bench.utils.progress import create_progress_bar, log_status

ROWS_PER_CHUNK = 16


def load_or_reduce_arrays(
    measurement: ArrayMeasurement,
    task: Task,
    rows_by_fold: Sequence[Sequence[Row]],
    store: ModelStore,
    session: ModelSession | None,
) -> list[dict[str, NDArray[Any]]]:
    """Return each fold's result. The measured arrays are deleted once all results are stored."""
    key = measurement.version, store.checkpoint.weights_key
    result_paths = []
    for rows in rows_by_fold:
        row_keys = [measurement.compute_row_key(row) for row in rows]
        result_paths.append(store.fits_directory / f"{measurement.name}-{compute_digest(key, row_keys)}.npz")
    # The name covers all folds, so that a run that was interrupted between two of them finds it again.
    chunk_directory = (
        store.fits_directory / f"activations-{compute_digest([path.name for path in result_paths])}"
    )
    if not all(path.exists() for path in result_paths):
        rows_by_path = dict(zip(result_paths, rows_by_fold, strict=True))
        session = require_session(session)
        with hold_lock(store.fits_directory / measurement.name):
            _write_missing_results(measurement, task, rows_by_path, chunk_directory, session)
    if session:
        shutil.rmtree(chunk_directory, ignore_errors=True)
    return [dict(np.load(path)) for path in result_paths]


def _write_missing_results(
    measurement: ArrayMeasurement,
    task: Task,
    rows_by_path: dict[Path, Sequence[Row]],
    chunk_directory: Path,
    session: ModelSession,
) -> None:
    missing_paths = [path for path in rows_by_path if not path.exists()]
    if not missing_paths:  # another process wrote them while this one waited for the lock
        return
    remove_temp_files(chunk_directory.parent, f"{measurement.name}-")
    all_rows = sorted({row for rows in rows_by_path.values() for row in rows}, key=lambda row: row.id)
    arrays = _load_or_measure_arrays(measurement, task, all_rows, chunk_directory, session)
    for path in missing_paths:
        rows = rows_by_path[path]
        result: dict[str, Any] = measurement.reduce(rows, [arrays[row] for row in rows])
        content = BytesIO()
        np.savez(content, **result)
        write_atomically(path, content.getvalue())


def _load_or_measure_arrays(
    measurement: ArrayMeasurement, task: Task, rows: list[Row], chunk_directory: Path, session: ModelSession
) -> dict[Row, NDArray[Any]]:
    """Return each row's array. Each chunk is a separate batch, so values do not depend on `workers`."""
    chunks = {
        chunk_directory / f"{start}.npy": rows[start : start + ROWS_PER_CHUNK]
        for start in range(0, len(rows), ROWS_PER_CHUNK)
    }
    # Workers divide work by row, so a chunk is submitted under its first row.
    missing_paths = {chunk[0]: path for path, chunk in chunks.items() if not path.exists()}
    work = {first_row: [chunks[path]] for first_row, path in missing_paths.items()}
    for first_row, _, array in session.run_measurement(partial(_measure_chunks, measurement), task, work):
        content = BytesIO()
        np.save(content, array)
        write_atomically(missing_paths[first_row], content.getvalue())
    arrays: dict[Row, NDArray[Any]] = {}
    for path, chunk in chunks.items():
        row_ends = np.cumsum([measurement.count_entries(row) for row in chunk])
        arrays.update(zip(chunk, np.split(np.load(path, mmap_mode="r"), row_ends[:-1]), strict=True))
    return arrays


def _measure_chunks(
    measurement: ArrayMeasurement, runner: FitModel, task: Task, work: Mapping[Row, Sequence[list[Row]]]
) -> Iterator[tuple[Row, list[Row], NDArray[Any]]]:
    row_count = sum(len(chunk) for (chunk,) in work.values())
    log_status(f"{measurement.title}: {format_count(row_count, 'row')}")
    with create_progress_bar(row_count, "rows") as progress_bar:
        for first_row, (chunk,) in work.items():
            yield first_row, chunk, measurement.measure(runner, chunk)
            progress_bar.update(len(chunk))
