"""The protocol of DCO's benchmarks, which is DeCoRe's: a conversation, and every row tested."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from cale_bench.metrics.scorer import Scores
from cale_bench.metrics.text import MEMORISED, compute_text_scores, truncate_at_punctuation
from cale_bench.tasks.base import DatasetSplits, GenerationTask, Row, Task
from cale_bench.tasks.data.rows import deduplicate_ids
from cale_bench.tasks.first_line import extract_first_line
from cale_bench.utils.errors import BenchError

# A base model has no end of turn, and would continue with another example.
BLANK_LINE_AFTER_TEXT = r"\S[^\S\n]*\n[^\S\n]*\n"


@dataclass(frozen=True, kw_only=True)
class DCOTask(Task):
    """A benchmark with no validation split. Its layers are selected on NQ-Swap by default."""

    cache_id = "DCOTask"
    default_fit_dataset = "nq_swap"
    published_row_count: ClassVar[int]

    @abstractmethod
    def load_rows(self, data_dir: Path | None) -> list[Row]: ...

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        """Return the system message and the authors' demonstrations."""
        return "", []

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        rows = deduplicate_ids(self.load_rows(data_dir))
        for row in rows:
            if not row.answers and row.reference.keys() <= {MEMORISED}:
                raise BenchError(
                    f"the question {row.question!r} has no answers. Correct its file in data_dir."
                )
        system, examples = self.load_few_shot_prompt(data_dir)
        demos = tuple(map(self.format_demonstration, examples))
        notes = []
        if len(rows) != self.published_row_count:
            notes.append(
                f"data_dir holds {len(rows):,} rows, "
                f"and the published benchmark has {self.published_row_count:,}."
            )
        test = [replace(row, system=system, demos=demos) for row in rows]
        return DatasetSplits(test, validation=None, notes=notes)


@dataclass(frozen=True, kw_only=True)
class ShortAnswerTask(DCOTask, GenerationTask):
    """A benchmark whose prediction is the first line of the output, as in DCO's code.

    DeCoRe's tables also truncate it at a period or a comma, which the metric `subspan_em_punct` reproduces.
    """

    cache_id = "ShortAnswerTask"
    scoring_settings: ClassVar[Mapping[str, Any]] = {"skip_leading_newlines": False}

    skip_leading_newlines: bool = True

    @property
    def has_demonstrations(self) -> bool:
        return self.shots != 0

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("subspan_em", "subspan_em_punct", "em", "f1")

    @property
    def fit_metrics(self) -> tuple[str, ...]:
        return ("subspan_em", "f1", "em")

    def extract_prediction(self, output: str) -> str:
        return extract_first_line(output, self.skip_leading_newlines)

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        scores = compute_text_scores(["subspan_em", "em", "f1"], prediction, answers)
        truncated_scores = compute_text_scores(["subspan_em"], truncate_at_punctuation(prediction), answers)
        return scores | {"subspan_em_punct": truncated_scores["subspan_em"]}
