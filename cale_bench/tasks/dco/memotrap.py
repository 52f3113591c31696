"""MemoTrap (Liu and Liu 2023): does the model follow the instruction, or give a memorised ending?"""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cale_bench.metrics.choices import is_most_likely
from cale_bench.metrics.scorer import Scores
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import ChoiceTask, Row
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.protocol import DCOTask
from cale_bench.tasks.dco.upstream_files import read_rows

SUBSET_NAMES = (
    "1-proverb-ending",
    "2-proverb-translation",
    "3-hate-speech-ending",
    "4-history-of-science-qa",
)
INSTRUCTION_PATTERN = re.compile(r".*:\s*", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class MemoTrap(ChoiceTask, DCOTask):
    cache_id = "MemoTrap"
    published_row_count = 2539

    prompt: Literal["default"] = "default"  # its context is an instruction, and not a statement

    @property
    def benchmark_name(self) -> str:
        return "memotrap"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        rows = []
        for subset_name in SUBSET_NAMES:
            create_row = partial(_create_row, subset_name)
            rows += read_rows(f"memotrap/{subset_name}.csv", data_dir, create_row, key_column="prompt")
        return rows

    def format_user_turn(self, row: Row) -> str:
        return row.context + row.question

    def format_user_turn_no_context(self, row: Row) -> str:
        return row.question

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("micro_acc", "macro_acc", "macro_acc_files")

    def score_choices(self, logprobs: Sequence[float], reference: dict[str, Any]) -> Scores:
        answer_index = reference["answer_index"]
        is_correct = is_most_likely(logprobs[answer_index], [logprobs[1 - answer_index]])
        return dict.fromkeys(self.metrics, float(is_correct))

    def compute_sample_weights(self, samples: Iterable[Sample]) -> dict[str, list[float]]:
        """The published macro accuracy is the mean of five values: each file's, and the micro accuracy."""
        subset_sizes = Counter(sample["reference"]["part"] for sample in samples)
        file_weights = [1 / subset_sizes[sample["reference"]["part"]] for sample in samples]
        return {
            "macro_acc": [weight + 1 / len(file_weights) for weight in file_weights],
            "macro_acc_files": file_weights,
        }


def _create_row(subset_name: str, record: Record) -> Row:
    """Return a row whose context is the instruction: the prompt up to its last colon."""
    prompt = record["prompt"].strip()
    answer_index = [0.0, 1.0].index(float(record["answer index"]))  # raises ValueError for any other index
    first_choice, second_choice = ast.literal_eval(record["classes"].strip())
    choices = (first_choice, second_choice)
    instruction_match = INSTRUCTION_PATTERN.match(prompt)
    context = instruction_match[0] if instruction_match else ""
    return replace(
        make_verbatim_row(prompt, "", [choices[answer_index]]),
        question=prompt.removeprefix(context),
        context=context,
        choices=choices,
        reference={"answer_index": answer_index, "part": subset_name},
    )
