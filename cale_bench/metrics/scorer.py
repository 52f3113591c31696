"""The interface of metrics that need a model or other files.

Those files may be unavailable, so a scorer runs only after the outputs are stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cale_bench.store.schema import Sample

Scores = dict[str, float]  # by metric name
# Returns one `Scores` for each sample. It may read only a sample's `prediction`, `answers` and `reference`.
BatchScoreFunction = Callable[[Sequence[Sample]], list[Scores]]


@dataclass(frozen=True)
class FetchedScorer:
    """A scorer whose files are on disk, and whose model is not loaded yet."""

    version: str  # changes whenever the code or a file that affects the scores changes
    load_score_function: Callable[[str], BatchScoreFunction]  # takes the `device` setting


class Scorer(ABC):
    @property
    @abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that this scorer computes."""

    @abstractmethod
    def fetch_files(self, data_dir: Path | None) -> FetchedScorer:
        """Download and validate the files without loading a model. Raise a BenchError on failure."""
