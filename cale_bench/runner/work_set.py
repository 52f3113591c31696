"""The missing samples of a grid, and the journals in which cluster jobs store them until they are merged."""

from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, NotRequired, Self, TypedDict

from cale_bench.runner.session import ModelSession
from cale_bench.runner.variant import Variant
from cale_bench.store.run import format_sample_key
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import Row, Task
from cale_bench.utils.jsonl import append_record, read_records, truncate_partial_line
from cale_bench.workers.partitioning import partition_rows

if TYPE_CHECKING:
    from cale_bench.runner.inference import InferenceRunner

JOURNAL_DIRECTORY_NAME = "shares"  # in the grid's directory; it has one file for each job


class SampleOutput(TypedDict):
    """A computed sample. It is also one line of a journal."""

    keys: list[str]
    seconds: float  # since the previous sample of the same process
    sample: Sample
    fallbacks: NotRequired[dict[str, str]]  # the fast paths that were off in that process, if any


@dataclass(frozen=True)
class WorkSet:
    """The variants to run on each row, and the keys to store their samples under."""

    title: str  # for the status line
    task: Task
    variants_by_row: Mapping[Row, Sequence[Variant]]
    row_keys: Mapping[Row, str]
    variant_keys: Mapping[Variant, list[str]]  # equal settings that are written differently have several keys

    @property
    def output_count(self) -> int:
        return sum(map(len, self.variants_by_row.values()))

    def get_sample_keys(self, row: Row, variant: Variant) -> list[str]:
        return [format_sample_key(key, self.row_keys[row]) for key in self.variant_keys[variant]]

    def iterate_sample_keys(self) -> Iterator[str]:
        for row, variants in self.variants_by_row.items():
            for variant in variants:
                yield from self.get_sample_keys(row, variant)

    def exclude_keys(self, excluded_keys: Container[str]) -> Self:
        """Return a copy without the samples whose keys are all in `excluded_keys`."""
        variants_by_row = {}
        for row, variants in self.variants_by_row.items():
            remaining_variants = [
                variant
                for variant in variants
                if not all(key in excluded_keys for key in self.get_sample_keys(row, variant))
            ]
            if remaining_variants:
                variants_by_row[row] = remaining_variants
        return replace(self, variants_by_row=variants_by_row)

    def split_into_shards(self, max_shard_count: int) -> list[Self]:
        return [
            replace(self, variants_by_row=shard, row_keys={row: self.row_keys[row] for row in shard})
            for shard in partition_rows(self.variants_by_row, max_shard_count)
        ]

    def compute_outputs(self, session: ModelSession) -> Generator[SampleOutput]:
        measure = partial(_generate_timed_samples, title=self.title)
        results = session.run_measurement(measure, self.task, self.variants_by_row)
        for row, variant, (sample, seconds, fallbacks) in results:
            output: SampleOutput = {
                "keys": self.get_sample_keys(row, variant),
                "seconds": seconds,
                "sample": sample,
            }
            if fallbacks:
                output["fallbacks"] = fallbacks
            yield output

    def write_journal(self, session: ModelSession, path: Path) -> None:
        """Append the outputs that are not in `path` yet. The file has one writer, so it needs no lock."""
        path.parent.mkdir(parents=True, exist_ok=True)
        truncate_partial_line(path)
        remaining_work = self.exclude_keys(set(read_journal_keys(path)))
        for output in remaining_work.compute_outputs(session):
            append_record(path, output)


def list_journal_paths(grid_directory: Path) -> list[Path]:
    return sorted((grid_directory / JOURNAL_DIRECTORY_NAME).glob("*.jsonl"))


def read_journal_keys(path: Path) -> Iterator[str]:
    return (key for output in read_records(path) for key in output["keys"])


def _generate_timed_samples(
    runner: InferenceRunner, task: Task, work: Mapping[Row, Sequence[Variant]], title: str
) -> Iterator[tuple[Row, Variant, tuple[Sample, float, dict[str, str]]]]:
    """Yield each sample with the seconds since the previous one, and the runner's fallbacks."""
    runner.load_amateurs(work)  # first, so that loading is not timed
    fallbacks = runner.fallbacks
    previous_time = perf_counter()
    for row, variant, sample in runner.generate_samples(task, work, title):
        current_time = perf_counter()
        yield row, variant, (sample, current_time - previous_time, fallbacks)
        previous_time = current_time
