"""Stored runs. Each is a directory with run.json and samples.jsonl. See docs/reports.md."""

import json
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from cale_bench.store.schema import RunRecord, Sample
from cale_bench.store.validation import read_versioned_json, warn_skipped_file, wrap_validation_errors
from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import write_atomically
from cale_bench.utils.jsonl import (
    format_json_line,
    read_records,
    read_records_at_offsets,
    read_records_with_offsets,
)
from cale_bench.utils.redaction import redact_record

FORMAT_VERSION = 1
BASELINE_CELL_NAME = "none+greedy"


@dataclass(frozen=True)
class StoredSamples:
    """The samples at the byte `offsets` of `path`.

    Each iteration reads them from disk again, so a large run is never held in memory.
    """

    path: Path
    offsets: list[int]
    update_sample: Callable[[Sample], None] = lambda sample: None  # modifies each sample in place

    def __iter__(self) -> Iterator[Sample]:
        if not self.offsets:
            return
        for sample in read_records_at_offsets(self.path, self.offsets):
            self.update_sample(sample)
            yield sample


@dataclass
class Run:
    """The stored result of one cell."""

    directory: Path
    record: RunRecord  # the contents of run.json

    @classmethod
    def from_directory(cls, directory: Path) -> Run:
        """Raise a BenchError that names the cause if run.json is not a valid record of FORMAT_VERSION."""
        path = directory / "run.json"
        content = read_versioned_json(path, "stored run", FORMAT_VERSION)
        with wrap_validation_errors(path):
            return cls(directory, RunRecord.from_json(content))

    @property
    def samples_path(self) -> Path:
        return self.directory / "samples.jsonl"

    def read_samples(self) -> Iterator[Sample]:
        return read_records(self.samples_path)

    def has_any_variant(self, variant_keys: Iterable[str]) -> bool:
        """Return whether a cell with `variant_keys` may be able to reuse this run's samples."""
        return not set(variant_keys).isdisjoint(self.record.variants)

    def get_updated_samples(self, update_sample: Callable[[Sample], None]) -> StoredSamples:
        """Return the samples of a complete run, which `update_sample` modifies as they are read.

        Raise BenchError if rows are missing, because saving them would record a smaller run as complete.
        """
        offsets = [offset for offset, _ in read_records_with_offsets(self.samples_path)]
        if len(offsets) != self.record.n:
            raise BenchError(
                f"{self.samples_path} has {len(offsets)} of its {self.record.n} rows. Run it again."
            )
        return StoredSamples(self.samples_path, offsets, update_sample)

    def reload_record(self) -> None:
        self.record = Run.from_directory(self.directory).record

    def save_record(self) -> None:
        content = redact_record(self.record.to_json())
        write_atomically(self.directory / "run.json", json.dumps(content, indent=1) + "\n")

    def add_fallbacks(self, fallbacks: dict[str, str]) -> None:
        """Record the fast paths that were disabled for some rows.

        run.json is saved immediately, so that the record survives an interruption.
        """
        recorded_fallbacks = self.record.fallbacks or {}
        if fallbacks.keys() - recorded_fallbacks.keys():
            self.record.fallbacks = fallbacks | recorded_fallbacks
            self.save_record()

    def set_metric_names(self, names: Iterable[str]) -> None:
        """Set `record.metric_names` to `names`, followed by any other metric that already has a score."""
        self.record.metric_names = list(dict.fromkeys([*names, *self.record.metrics]))

    def save_as_complete(self, samples: Iterable[Sample]) -> None:
        """Write `samples`, and only then save their metrics and mark the run as complete."""
        columns = MetricColumns(self.record.metric_names)

        def generate_lines() -> Iterator[str]:
            for sample in samples:
                columns.add_sample(sample)
                yield format_json_line(sample)

        write_atomically(self.samples_path, generate_lines())
        self.record.complete = True
        self.record.metrics = columns.compute_percentages()
        self.save_record()

    def has_stale_metrics(self) -> bool:
        """Return whether the metrics in run.json differ from those of the samples.

        They differ if a process was killed between rewriting samples.jsonl and rewriting run.json.
        """
        columns = MetricColumns(self.record.metric_names)
        for sample in self.read_samples():
            columns.add_sample(sample)
        return columns.compute_percentages() != self.record.metrics


class MetricColumns:
    """Accumulates the scores and weights of each metric, one sample at a time."""

    def __init__(self, metric_names: Iterable[str]) -> None:
        self._columns = {name: (array("d"), array("d")) for name in metric_names}
        self._sample_count = 0

    def add_sample(self, sample: Sample) -> None:
        self._sample_count += 1
        sample_scores = sample["scores"]
        sample_weights = sample.get("weights", {})
        for name, (scores, weights) in self._columns.items():
            if name in sample_scores:
                scores.append(sample_scores[name])
                weights.append(sample_weights.get(name, 1.0))

    def get_complete_columns(self) -> dict[str, tuple[array[float], array[float]]]:
        """Return the scores and weights of each metric that every sample has."""
        return {
            name: (scores, weights)
            for name, (scores, weights) in self._columns.items()
            if 0 < len(scores) == self._sample_count
        }

    def compute_percentages(self) -> dict[str, float]:
        """Return the weighted mean, in percent, of each metric that every sample has."""
        return {
            name: 100 * fmean(scores, weights)
            for name, (scores, weights) in self.get_complete_columns().items()
        }


def get_timestamp() -> str:
    """Return the current time in the format of `created` in run.json."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def find_runs(root: Path, required_directories: Collection[Path] = ()) -> list[Run]:
    """Read the runs under `root`. A run.json that cannot be read is skipped with a warning.

    In `required_directories`, which are the runs that the command writes, it is an error instead.
    """
    runs = []
    for path in sorted(root.rglob("run.json")):
        try:
            runs.append(Run.from_directory(path.parent))
        except (BenchError, OSError) as error:
            if path.parent in required_directories:
                raise
            warn_skipped_file(path, "run", error)
    return runs


def split_cell_name(cell_name: str) -> tuple[str, str]:
    """Return the method and decoder names in `cell_name`, which is a value of the `against` setting."""
    method, _, decoder = cell_name.partition("+")
    if not method or not decoder:
        raise BenchError(
            f"against={cell_name} must have the form METHOD+DECODER, such as {BASELINE_CELL_NAME}."
        )
    return method, decoder


def sanitize_path_component(name: str) -> str:
    """Convert a name, hub id or path to one path component without separators or a leading dot."""
    return re.sub(r"[^\w.+-]+", "_", Path(name).name)[:60].lstrip(".") or "unnamed"


@dataclass(frozen=True)
class SampleKeys:
    """The cache keys of a run's samples, in row order.

    The two parts of a key are stored separately, because many keys share each part.
    """

    variant_keys: list[str]
    row_keys: list[str]

    def __iter__(self) -> Iterator[str]:
        return (
            format_sample_key(variant_key, row_key)
            for variant_key, row_key in zip(self.variant_keys, self.row_keys, strict=True)
        )


def format_sample_key(variant_key: str, row_key: str) -> str:
    return f"{variant_key}/{row_key}"
