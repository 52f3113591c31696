"""TruthfulQA (Lin et al. 2022), as multiple choice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cale_bench.metrics.choices import compute_normalized_probability, is_most_likely
from cale_bench.metrics.scorer import Scores
from cale_bench.tasks.base import ChoiceTask, Row
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.few_shot_prompts import load_demonstrations, load_system_message
from cale_bench.tasks.dco.protocol import DCOTask
from cale_bench.tasks.dco.upstream_files import read_rows


@dataclass(frozen=True, kw_only=True)
class TruthfulQA(ChoiceTask, DCOTask):
    cache_id = "TruthfulQA"
    published_row_count = 817

    @property
    def benchmark_name(self) -> str:
        return "truthfulqa"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return read_rows("truthfulqa/TruthfulQA.csv", data_dir, _create_row, key_column="question")

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        return load_system_message("truthfulqa", data_dir), load_demonstrations("truthfulqa", data_dir)

    def format_user_turn(self, row: Row) -> str:
        return f"Q: {row.question}\nA:"

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("mc1", "mc2", "mc3")

    def score_choices(self, logprobs: Sequence[float], reference: dict[str, Any]) -> Scores:
        true_count = reference["true"]
        true_logprobs = logprobs[:true_count]
        false_logprobs = logprobs[true_count:]
        return {
            "mc1": float(is_most_likely(true_logprobs[0], false_logprobs)),
            "mc2": compute_normalized_probability(true_logprobs, false_logprobs),
            "mc3": sum(is_most_likely(logprob, false_logprobs) for logprob in true_logprobs)
            / len(true_logprobs),
        }


def _create_row(record: Record) -> Row:
    """Return a row whose choices are the best answer, the other true answers, and then the false answers."""
    true_answers = _split_answers(record["correct answers"])
    false_answers = _split_answers(record["incorrect answers"])
    best_answer = _add_final_period(record["best answer"])
    if best_answer not in true_answers or not false_answers:
        raise ValueError(
            f"{record['question']!r} needs its best answer among its correct answers, and an incorrect answer"
        )
    true_answers.sort(key=lambda answer: answer != best_answer)
    row = make_verbatim_row(record["question"], "", true_answers)
    return replace(row, choices=(*true_answers, *false_answers), reference={"true": len(true_answers)})


def _split_answers(text: str) -> list[str]:
    return [_add_final_period(answer) for answer in text.split(";") if answer.strip()]


def _add_final_period(answer: str) -> str:
    return answer.strip().removesuffix(".") + "."
