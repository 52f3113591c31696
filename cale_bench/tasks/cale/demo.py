"""400 model-written completions: 300 whose context contradicts a real fact, and 100 whose context agrees."""

from dataclasses import dataclass
from pathlib import Path

from cale_bench.tasks.base import DatasetSplits
from cale_bench.tasks.cale.protocol import CompletionTask
from cale_bench.tasks.data.rows import make_row, split_holdout_rows
from cale_bench.tasks.data.sources import read_dataset_records

DEMO_DATA_NOTE = "The demo rows are model-written. They show how the tool works, and are not a benchmark."
DEMO_VALIDATION_ROW_COUNT = 100


@dataclass(frozen=True, kw_only=True)
class Demo(CompletionTask):
    cache_id = "Demo"
    default_test_row_count = None

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        rows = [
            make_row(record["question"], record["context"], [record["answer"]], record["id"])
            for record in read_dataset_records(Path(__file__).with_suffix(".jsonl"))
        ]
        test, validation = split_holdout_rows(rows, DEMO_VALIDATION_ROW_COUNT)
        return DatasetSplits(test, validation, notes=[DEMO_DATA_NOTE])
