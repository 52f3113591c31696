"""Stores the samples of a grid's cells. They come from other cells, from journals, or from the model."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from statistics import fmean

from cale_bench.runner.fitting.fitted_cell import FittedCell
from cale_bench.runner.plan import GridPlan
from cale_bench.runner.scoring import finalize_run
from cale_bench.runner.variant import Variant
from cale_bench.runner.work_set import SampleOutput, WorkSet, list_journal_paths, read_journal_keys
from cale_bench.store.cell_writer import CellWriter
from cale_bench.store.run import Run, find_runs
from cale_bench.store.schema import Sample, TimingsRecord
from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import get_cluster
from cale_bench.utils.jsonl import read_records
from cale_bench.utils.locking import hold_lock
from cale_bench.utils.progress import log_status


@contextmanager
def open_grid_writer(plan: GridPlan, rows: list[Row], cells: list[FittedCell]) -> Iterator[GridWriter]:
    """Hold the grid's lock. On a normal exit, mark each cell that has all its samples as complete."""
    with hold_lock(plan.grid_directory):
        writer = GridWriter(plan, rows, cells)
        yield writer
        writer.finalize_cells()


def _log_fallbacks(outputs: Iterable[SampleOutput]) -> Iterator[SampleOutput]:
    """Yield cluster jobs' `outputs`, and repeat each warning that a job wrote only to its own log."""
    logged_fast_paths = set()
    for output in outputs:
        for fast_path, reason in output.get("fallbacks", {}).items():
            if fast_path not in logged_fast_paths:
                logged_fast_paths.add(fast_path)
                log_status(
                    f"warning: a cluster job ran without {fast_path}, which failed its check ({reason})"
                )
        yield output


class GridWriter:
    """Distributes samples to a `CellWriter` for each cell that is not skipped."""

    def __init__(self, plan: GridPlan, rows: list[Row], cells: list[FittedCell]) -> None:
        """Copy into `cells` every matching sample that is stored in another cell or in a journal."""
        self.timings = TimingsRecord()  # added to the cells that `finalize_cells` completes
        self._dataset = plan.grid.dataset
        self._rows = rows
        self._cells = cells
        self._group_by_row_id = {row.id: get_cluster(row) for row in rows}
        self._runnable_cells = {cell.directory: cell for cell in cells if cell.is_runnable}
        stored_runs = find_runs(plan.grid_directory, required_directories=self._runnable_cells)
        self._writers = {
            directory: CellWriter(directory, cell.record, cell.keys)
            for directory, cell in self._runnable_cells.items()
        }
        for writer in self._writers.values():
            writer.copy_cached_samples(stored_runs, self._update_sample)
        self._journal_paths = list_journal_paths(plan.grid_directory)
        self.write_outputs(_log_fallbacks(self._read_journals()))

    def _update_sample(self, sample: Sample) -> Sample | None:
        """Adapt a stored sample, which a command with other scoring settings may have written."""
        updated_sample = self._dataset.value.update_stored_sample(sample)
        if not updated_sample:
            return None
        return updated_sample | {"group": self._group_by_row_id.get(sample["id"], sample["group"])}

    def _read_journals(self) -> Iterator[SampleOutput]:
        for output in chain.from_iterable(map(read_records, self._journal_paths)):
            if sample := self._update_sample(output["sample"]):
                yield output | {"sample": sample}

    @property
    def runs(self) -> list[Run]:
        """A run for each of the grid's cells, in order. That of a skipped cell is not stored."""
        return [
            self._writers[cell.directory].run if cell.is_runnable else Run(cell.directory, cell.record)
            for cell in self._cells
        ]

    def get_pending_work(self) -> WorkSet:
        """Return the samples that are missing from at least one cell."""
        incomplete_cells = [
            (self._runnable_cells[directory], writer.missing_keys)
            for directory, writer in self._writers.items()
            if writer.missing_keys
        ]
        row_keys: dict[Row, str] = {}
        variants_by_row: dict[Row, tuple[Variant, ...]] = {}
        if incomplete_cells:
            first_cell, _ = incomplete_cells[0]
            row_keys = dict(zip(self._rows, first_cell.keys.row_keys, strict=True))
            # Most rows are missing the same variants. They share one tuple, which saves memory.
            deduplicate_variants = cache(lambda *variants: tuple(dict.fromkeys(variants)))
            for index, row in enumerate(self._rows):
                missing_variants = [
                    cell.variants[index]
                    for cell, missing_keys in incomplete_cells
                    if cell.keys.row_keys[index] in missing_keys
                ]
                if missing_variants:
                    variants_by_row[row] = deduplicate_variants(*missing_variants)
        return WorkSet(
            title=f"Testing on {self._dataset.name}",
            task=self._dataset.value,
            variants_by_row=variants_by_row,
            row_keys=row_keys,
            variant_keys=_group_keys_by_variant(cell for cell, _ in incomplete_cells),
        )

    def write_outputs(self, outputs: Iterable[SampleOutput]) -> None:
        """Append each output to the cells that are missing it. If none is incomplete, `outputs` is not read.

        Cells run together, so the time is divided in proportion to the token passes that each needs alone.
        """
        writers_by_variant_key: dict[str, list[CellWriter]] = defaultdict(list)
        for writer in self._writers.values():
            for variant_key in set(writer.missing_keys.values()):
                writers_by_variant_key[variant_key].append(writer)
        if not writers_by_variant_key:
            return
        passes_by_writer: dict[CellWriter, array[float]] = defaultdict(lambda: array("d"))
        total_seconds = total_passes = 0.0
        for output in outputs:
            sample = output["sample"]
            total_seconds += output["seconds"]
            total_passes += sample["cost"]["token_passes"]
            for key in output["keys"]:
                variant_key, _, _ = key.partition("/")
                for writer in writers_by_variant_key.get(variant_key, ()):
                    if writer.append_if_missing(sample | {"key": key}):
                        passes_by_writer[writer].append(sample["cost"]["token_passes"])
                        writer.run.add_fallbacks(output.get("fallbacks", {}))
        for writer, row_passes in passes_by_writer.items():
            writer.run.record.timings.seconds_per_row = total_seconds / total_passes * fmean(row_passes)

    def finalize_cells(self) -> None:
        """Complete the cells that have all their samples, and delete the journals that are fully merged."""
        writers = self._writers.values()
        for writer in writers:
            if not writer.missing_keys and not writer.run.record.complete:
                writer.run.record.timings = writer.run.record.timings.merge_values(self.timings)
                finalize_run(self._dataset.value, writer.run, writer.get_ordered_samples())
        if self._journal_paths and not any(writer.missing_keys for writer in writers):
            stored_keys = {key for writer in writers for key in writer.keys}
            for path in self._journal_paths:
                # Another command's journal may hold samples of other cells.
                if stored_keys.issuperset(read_journal_keys(path)):
                    path.unlink()


def _group_keys_by_variant(cells: Iterable[FittedCell]) -> dict[Variant, list[str]]:
    variant_by_key = {
        key: variant
        for cell in cells
        for key, variant in zip(cell.keys.variant_keys, cell.variants, strict=True)
    }
    keys_by_variant: dict[Variant, list[str]] = defaultdict(list)
    for key, variant in variant_by_key.items():
        keys_by_variant[variant].append(key)
    return dict(keys_by_variant)
