"""A question typed on the command line, as a dataset of one row."""

from dataclasses import dataclass
from pathlib import Path

from cale_bench.tasks.base import DatasetSplits, Task
from cale_bench.tasks.cale.protocol import QuestionTask

# Its suffix selects the settings and prompt of a user's file. No such file is read.
PLACEHOLDER_FILE_NAME = "<question>.txt"


@dataclass(frozen=True, kw_only=True)
class TypedQuestion(QuestionTask):
    """Replaces the task `template` while a grid is planned, so that checks and folds use the typed row."""

    cache_id = "TypedQuestion"
    missing_context_hint = 'Pass context="...".'

    template: Task
    pool: DatasetSplits

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        return self.pool

    @property
    def benchmark_name(self) -> str:
        return self.template.benchmark_name
