"""Appends the missing samples of one run, and keeps its run.json consistent with them."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

from cale_bench.store.run import Run, SampleKeys, StoredSamples
from cale_bench.store.schema import RunRecord, Sample
from cale_bench.utils.files import remove_temp_files
from cale_bench.utils.jsonl import append_record, read_records_with_offsets, truncate_partial_line


def _merge_records(requested: RunRecord, stored: RunRecord) -> RunRecord:
    """Take notes and settings such as `limit` from `requested`, and results from `stored`."""
    merged = deepcopy(requested)
    stored = deepcopy(stored)
    merged.complete = stored.complete
    merged.metrics = stored.metrics
    merged.unscored = stored.unscored
    merged.created = stored.created
    merged.timings = stored.timings
    merged.versions = stored.versions
    merged.fallbacks = stored.fallbacks
    if stored.dataset_revisions:  # a rerun on a data_dir copy has none
        merged.dataset_revisions = stored.dataset_revisions | (requested.dataset_revisions or {})
    # A later release may have added keys within format 1.
    merged.copy_undeclared_items(stored)
    merged.config.copy_undeclared_items(stored.config)
    merged.config.model.copy_undeclared_items(stored.config.model)
    if merged.winner and stored.winner:
        merged.winner.copy_undeclared_items(stored.winner)
    if merged.fit.search and stored.fit.search:
        merged.fit.search.copy_undeclared_items(stored.fit.search)
    return merged


class CellWriter:
    """Writes the run of one cell, and tracks which of its samples are missing.

    `missing_keys` maps the row key of each missing sample to its variant key.
    """

    def __init__(self, directory: Path, record: RunRecord, keys: SampleKeys) -> None:
        self.keys = keys
        stored_record = Run.from_directory(directory).record if (directory / "run.json").exists() else None
        merged_record = _merge_records(record, stored_record) if stored_record else deepcopy(record)
        self.run = Run(directory, merged_record)
        self.run.set_metric_names(record.metric_names)
        remove_temp_files(directory)
        truncate_partial_line(self.run.samples_path)
        self.missing_keys = dict(zip(keys.row_keys, keys.variant_keys, strict=True))
        # On a file system that ignores locks, two processes may have appended the same row.
        has_extra_samples = False
        for sample in self.run.read_samples():
            if not self._mark_present(sample):
                has_extra_samples = True
        if self.missing_keys or has_extra_samples:
            self.run.record.complete = False
            self.run.record.metrics = {}
        if stored_record is None or self.run.record.to_json() != stored_record.to_json():
            self.run.save_record()

    def copy_cached_samples(
        self, source_runs: list[Run], update_sample: Callable[[Sample], Sample | None]
    ) -> None:
        """Copy missing samples from `source_runs`.

        `update_sample` adapts a sample to this cell, or returns None if it cannot be reused.
        """
        for source_run in source_runs:
            if not self.missing_keys or not source_run.has_any_variant(self.run.record.variants):
                continue
            self.run.record.timings = source_run.record.timings.merge_values(self.run.record.timings)
            for sample in source_run.read_samples():
                if not self._is_missing(sample):
                    continue
                updated_sample = update_sample(sample)
                if updated_sample and self.append_if_missing(updated_sample):
                    self.run.add_fallbacks(source_run.record.fallbacks or {})

    def append_if_missing(self, sample: Sample) -> bool:
        """Return whether `sample` was appended."""
        was_missing = self._mark_present(sample)
        if was_missing:
            append_record(self.run.samples_path, sample)
        return was_missing

    def _is_missing(self, sample: Sample) -> bool:
        variant_key, _, row_key = sample["key"].partition("/")
        return self.missing_keys.get(row_key) == variant_key

    def _mark_present(self, sample: Sample) -> bool:
        """Remove `sample` from `missing_keys`, and return whether it was missing."""
        if not self._is_missing(sample):
            return False
        _, _, row_key = sample["key"].partition("/")
        del self.missing_keys[row_key]
        return True

    def get_ordered_samples(self) -> StoredSamples:
        """Return the samples in row order, whichever order they were appended in."""
        offsets_by_key = {
            sample["key"]: offset for offset, sample in read_records_with_offsets(self.run.samples_path)
        }
        return StoredSamples(self.run.samples_path, [offsets_by_key[key] for key in self.keys])
