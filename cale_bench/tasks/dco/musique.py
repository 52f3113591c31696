"""MuSiQue (Trivedi et al. 2022): multi-hop questions, answered directly or after reasoning."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from cale_bench.core.conversation import Conversation, Demonstration
from cale_bench.metrics.scorer import Scores
from cale_bench.tasks.base import GenerationTask, Row
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.few_shot_prompts import load_demonstrations
from cale_bench.tasks.dco.protocol import BLANK_LINE_AFTER_TEXT, DCOTask
from cale_bench.tasks.dco.upstream_files import read_rows
from cale_bench.utils.errors import BenchError

FINAL_ANSWER_PATTERN = re.compile(r".* answer is:? (.*)")  # the last one on the first line
COT_DEMONSTRATION_COUNT = 17


@dataclass(frozen=True, kw_only=True)
class MuSiQue(DCOTask, GenerationTask):
    """As in the authors' code, demonstrations have no paragraphs, and the no-context prompt omits them."""

    cache_id = "MuSiQue"
    published_row_count = 2417
    missing_context_hint = "Use dataset.setting=direct_open_book or cot_open_book."
    scoring_settings: ClassVar[Mapping[str, Any]] = {"skip_leading_newlines": False}

    skip_leading_newlines: bool = True
    setting: Literal["direct_open_book", "direct_closed_book", "cot_open_book", "cot_closed_book"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.uses_chain_of_thought and (self.shots or 0) > COT_DEMONSTRATION_COUNT:
            raise BenchError(
                f"dataset.shots={self.shots}, but only {COT_DEMONSTRATION_COUNT} MuSiQue demonstrations "
                "have a chain of thought."
            )

    @property
    def uses_chain_of_thought(self) -> bool:
        return self.setting.startswith("cot")

    @property
    def benchmark_name(self) -> str:
        return f"musique_{self.setting}"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        rows = read_rows("musique/validation.jsonl", data_dir, _create_row)
        return rows if self.setting.endswith("open_book") else [replace(row, context="") for row in rows]

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        if self.uses_chain_of_thought:
            system = "Answer the following question by reasoning step-by-step."
            answer_key = "answer_cot"
        else:
            system = "Answer the following question."
            answer_key = "answer_direct"
        return system, load_demonstrations("musique", data_dir, answer_key=answer_key)

    def format_user_turn(self, row: Row) -> str:
        question = self.format_user_turn_no_context(row)
        return f"{row.context}\n\n{question}" if row.context else question

    def format_user_turn_no_context(self, row: Row) -> str:
        return f"Q: {row.question}\nAnswer:"

    def format_demonstration(self, row: Row) -> Demonstration:
        return f"Q: {row.question}\nA:", row.answers[0]

    def build_conversation_no_context(self, row: Row) -> Conversation:
        return Conversation(self.format_user_turn_no_context(row), row.system)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("subspan_em",)

    def get_stop_pattern(self, chat: bool) -> str | None:
        return None if chat else BLANK_LINE_AFTER_TEXT

    def extract_prediction(self, output: str) -> str:
        match = FINAL_ANSWER_PATTERN.match(output.lstrip() if self.skip_leading_newlines else output)
        return match[1].removesuffix(".") if match else output

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        """Match substrings, ignoring only case. Blank aliases are skipped, since they always match."""
        has_answer = any(answer.lower() in prediction.lower() for answer in answers if answer.strip())
        return {"subspan_em": float(has_answer)}


def _create_row(record: Record) -> Row:
    context = "\n\n".join(
        f"Wikipedia Title: {paragraph['title']}\n{paragraph['paragraph_text']} "
        for paragraph in record["paragraphs"]
        if paragraph["is_supporting"]
    )
    return make_verbatim_row(
        record["question"], context, [record["answer"], *record["answer_aliases"]], record["id"]
    )
