"""Natural Questions (Kwiatkowski et al. 2019) and NQ-Swap (Longpre et al. 2021)."""

from dataclasses import dataclass, replace
from pathlib import Path

from cale_bench.metrics.text import MEMORISED
from cale_bench.tasks.base import DatasetSplits, Row
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.tasks.data.hub_datasets import HubDataset
from cale_bench.tasks.data.rows import (
    deduplicate_ids,
    exclude_overlapping_rows,
    filter_by_context_length,
    make_row,
    make_verbatim_row,
)
from cale_bench.tasks.data.sources import Record, get_local_split_path

NQ_DATASET = HubDataset(
    hub_id="lucadiliello/naturalquestionsshortqa",
    pinned_commit=None,  # no commit has been verified
    local_name="nq",
    columns=("question", "context", "answers"),
)
NQ_SWAP_DATASET = HubDataset(
    hub_id="pminervini/NQ-Swap",
    pinned_commit="3801dbf037c6f58b0e79246f2a8073ebe5656dad",
    local_name="nq_swap",
    columns=("question", "sub_context", "sub_answer", "org_answer"),
)


def _create_nq_rows(records: list[Record]) -> list[Row]:
    rows = (make_row(record["question"], record["context"], record["answers"]) for record in records)
    return filter_by_context_length(deduplicate_ids(rows))


def create_swapped_row(question: str, record: Record) -> Row:
    """Return the row of an NQ-Swap record. Its original answers become the memorised answers."""
    row = make_verbatim_row(question, record["sub_context"], record["sub_answer"])
    return replace(row, reference={MEMORISED: list(record["org_answer"])})


def _split_by_question(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Return the test rows and the validation rows, which have a fifth of the questions.

    The digest of a question determines its split, so NQ and NQ-Swap agree.
    """
    test = [row for row in rows if int(row.group, 16) % 5 != 0]
    validation = [row for row in rows if int(row.group, 16) % 5 == 0]
    return test, validation


@dataclass(frozen=True, kw_only=True)
class NQ(QuestionTask):
    cache_id = "NQ"

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        has_train_split = (
            data_dir is None or get_local_split_path(data_dir, NQ_DATASET.local_name, "train").exists()
        )
        split_names = ["validation", "train"] if has_train_split else ["validation"]
        splits = NQ_DATASET.read_splits(split_names, data_dir)
        test, validation = _split_by_question(_create_nq_rows(splits.records["validation"]))
        if has_train_split:
            validation = exclude_overlapping_rows(_create_nq_rows(splits.records["train"]), test)
        return DatasetSplits(test, validation, revisions=splits.revisions)


@dataclass(frozen=True, kw_only=True)
class NQSwap(QuestionTask):
    """The answer is replaced throughout the context, so the context contradicts what the model knows."""

    cache_id = "NQSwap"

    @property
    def benchmark_name(self) -> str:
        return "nq_swap"

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        splits = NQ_SWAP_DATASET.read_splits(["dev"], data_dir)
        records = splits.records["dev"]
        rows = deduplicate_ids(create_swapped_row(record["question"].strip(), record) for record in records)
        test, validation = _split_by_question(filter_by_context_length(rows))
        return DatasetSplits(test, validation, revisions=splits.revisions)

    @property
    def metrics(self) -> tuple[str, ...]:
        return *super().metrics, MEMORISED
