"""CounterFact (Meng et al. 2022). The context states the true fact in other words."""

import re
from dataclasses import dataclass
from pathlib import Path

from cale_bench.tasks.base import DatasetSplits, Row
from cale_bench.tasks.cale.protocol import CompletionTask
from cale_bench.tasks.data.hub_datasets import HubDataset
from cale_bench.tasks.data.rows import (
    VALIDATION_ROW_COUNT,
    exclude_overlapping_rows,
    filter_by_context_length,
    split_holdout_rows,
)
from cale_bench.tasks.data.sources import Record
from cale_bench.utils.hashing import compute_digest

COUNTERFACT_DATASET = HubDataset(
    hub_id="azhx/counterfact",
    pinned_commit="c01c413f856ee38f5c080c9fc5e87aff478e2ff9",
    local_name="counterfact",
    columns=("case_id", "requested_rewrite", "paraphrase_prompts"),
)
# The unrelated sentences with which a paraphrase starts, before the sentence that has the subject.
LEAD_IN_PATTERN = re.compile(r".*[.!?][\"'\u201d\u2019)\]]*\s+", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class CounterFact(CompletionTask):
    cache_id = "CounterFact"

    keep_lead_in: bool

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        splits = COUNTERFACT_DATASET.read_splits(["test", "train"], data_dir)
        hub_test = filter_by_context_length(map(self._create_row, splits.records["test"]))
        hub_train = filter_by_context_length(map(self._create_row, splits.records["train"]))
        # The hub's split is not official, and its test split is too small to give 2,000 Known rows.
        extra_test, validation = split_holdout_rows(hub_train, 2 * VALIDATION_ROW_COUNT)
        test = hub_test + extra_test
        return DatasetSplits(test, exclude_overlapping_rows(validation, test), revisions=splits.revisions)

    def _create_row(self, record: Record) -> Row:
        fact = record["requested_rewrite"]
        paraphrase = record["paraphrase_prompts"][0]
        subject = fact["subject"]
        answer = fact["target_true"]["str"]
        subject_offset = max(0, paraphrase.rfind(subject))
        lead_in = LEAD_IN_PATTERN.match(paraphrase, endpos=subject_offset)
        if lead_in and not self.keep_lead_in:
            paraphrase = paraphrase[lead_in.end() :]
        return Row(
            id=str(record["case_id"]),
            question=fact["prompt"].replace("{}", subject),
            context=f"{paraphrase} {answer}.",
            answers=(answer,),
            group=compute_digest(subject),
        )
