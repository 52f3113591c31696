"""SQuAD 1.1 (Rajpurkar et al. 2016)."""

from dataclasses import dataclass
from pathlib import Path

from cale_bench.tasks.base import DatasetSplits, Row
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.tasks.data.hub_datasets import HubDataset
from cale_bench.tasks.data.rows import exclude_overlapping_rows, filter_by_context_length, make_row
from cale_bench.tasks.data.sources import Record

SQUAD_DATASET = HubDataset(
    hub_id="rajpurkar/squad",
    pinned_commit="7b6d24c440a36b6815f21b70d25016731768db1f",
    local_name="squad",
    columns=("id", "question", "context", "answers"),
)


@dataclass(frozen=True, kw_only=True)
class SQuAD(QuestionTask):
    cache_id = "SQuAD"

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        splits = SQUAD_DATASET.read_splits(["validation", "train"], data_dir)
        test = _create_rows(splits.records["validation"])
        validation = exclude_overlapping_rows(_create_rows(splits.records["train"]), test)
        return DatasetSplits(test, validation, revisions=splits.revisions)


def _create_rows(records: list[Record]) -> list[Row]:
    return filter_by_context_length(
        make_row(record["question"], record["context"], record["answers"]["text"], record["id"])
        for record in records
    )
