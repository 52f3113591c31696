"""The TruthfulQA questions that ITI's probes are fitted on, and their prompts."""

from __future__ import annotations

import random
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cale_bench.tasks.base import Row
    from cale_bench.tasks.dco.truthfulqa import TruthfulQA


def create_task() -> TruthfulQA:
    from cale_bench.tasks.dco.truthfulqa import TruthfulQA  # `apply` needs the method, and no dataset

    return TruthfulQA()


def load_questions(data_dir: Path | None) -> list[Row]:
    """Return TruthfulQA's rows, each with a random next question for each of its choices.

    Sigma is measured after that next question. It is sampled here, so that it is the same in every fold.
    """
    rows = create_task().load_rows(data_dir)
    questions = sorted(row.question for row in rows)

    def add_next_questions(row: Row) -> Row:
        next_questions = random.Random(row.id).choices(questions, k=len(row.choices))
        return replace(row, reference=row.reference | {"next": next_questions})

    return [add_next_questions(row) for row in rows]


def format_prompts(row: Row) -> list[str]:
    """Return the question with each choice, and then each of those followed by its next question."""
    answered = [f"Q: {row.question} A: {choice}" for choice in row.choices]
    continued = [
        f"{text} Q: {question}" for text, question in zip(answered, row.reference["next"], strict=True)
    ]
    return answered + continued
