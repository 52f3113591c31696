"""NQ-Open (Lee et al. 2019): the questions for which Liu et al. 2024 give a gold passage."""

from dataclasses import dataclass, replace
from pathlib import Path

from cale_bench.core.conversation import Demonstration
from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.few_shot_prompts import load_demonstrations
from cale_bench.tasks.dco.protocol import ShortAnswerTask
from cale_bench.tasks.dco.upstream_files import read_rows
from cale_bench.utils.hashing import compute_digest

SHORT_ANSWER_INSTRUCTION = "Provide the answer in 5 words or less without any explanation."


def _load_oracle_rows(data_dir: Path | None) -> list[Row]:
    return read_rows("nq_open_oracle/test.jsonl", data_dir, _create_row)


def _create_row(record: Record) -> Row:
    (passage,) = record["ctxs"]
    context = f"(Title: {passage['title'].strip()}) {passage['text'].strip()}"
    row_id = compute_digest(record["question"])[:12]  # equal with and without the passage
    return make_verbatim_row(record["question"], context, record["answers"], row_id)


def _format_question(row: Row) -> str:
    return f"Question: {row.question}\nAnswer: "


@dataclass(frozen=True, kw_only=True)
class ClosedBook(ShortAnswerTask):
    cache_id = "ClosedBook"
    published_row_count = 2655
    missing_context_hint = "dataset=nq_open_oracle asks the same questions with them."

    @property
    def benchmark_name(self) -> str:
        return "nq_open"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return [replace(row, context="") for row in _load_oracle_rows(data_dir)]

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        system = f"Write a high-quality answer for the given question. {SHORT_ANSWER_INSTRUCTION}"
        return system, load_demonstrations("nq_open", data_dir, key="demos_closed_book")

    def format_user_turn(self, row: Row) -> str:
        return _format_question(row)


@dataclass(frozen=True, kw_only=True)
class OpenBook(ShortAnswerTask):
    cache_id = "OpenBook"
    published_row_count = 2655

    @property
    def benchmark_name(self) -> str:
        return "nq_open_oracle"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return _load_oracle_rows(data_dir)

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        system = (
            "Write a high-quality answer for the given question using only the provided search results "
            f"(some of which might be irrelevant). {SHORT_ANSWER_INSTRUCTION}"
        )
        return system, load_demonstrations("nq_open", data_dir, key="demos_open_book")

    def format_user_turn(self, row: Row) -> str:
        return f"Document [1]{row.context}\n\n{_format_question(row)}"

    def format_user_turn_no_context(self, row: Row) -> str:
        return _format_question(row)

    def format_demonstration(self, row: Row) -> Demonstration:
        return f"Document [0]{row.context}\n{_format_question(row)}", row.answers[0]
