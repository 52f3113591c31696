"""XSum (Narayan et al. 2018): one-sentence summaries of the 1,000 articles that DeCoRe chose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cale_bench.metrics.bertscore import BERTScore
from cale_bench.metrics.factkb import FactKB
from cale_bench.metrics.rouge import compute_rouge_l
from cale_bench.metrics.scorer import Scorer, Scores
from cale_bench.tasks.base import GenerationTask, Row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.protocol import BLANK_LINE_AFTER_TEXT, DCOTask
from cale_bench.tasks.dco.upstream_files import read_rows
from cale_bench.utils.hashing import compute_digest


@dataclass(frozen=True, kw_only=True)
class XSum(DCOTask, GenerationTask):
    cache_id = "XSum"
    published_row_count = 1000
    scorer_selection_settings = ("bertscore_model", "bertscore_layer", "factkb_model")

    subset: Literal["total"] = "total"
    context: Literal["own"] = "own"
    bertscore_model: str | None
    bertscore_layer: int | None
    factkb_model: str | None

    @property
    def benchmark_name(self) -> str:
        return "xsum"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return read_rows("xsum/test.parquet", data_dir, _create_row)

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        return "Generate a summary comprising of 1 sentence for the given article.", []

    def format_user_turn(self, row: Row) -> str:
        return f"Article: {row.context}\n\nSummary: "

    def format_user_turn_no_context(self, row: Row) -> str:
        return "Summary: "

    @property
    def scorers(self) -> tuple[Scorer, ...]:
        scorers: list[Scorer] = []
        if self.bertscore_model:
            scorers.append(BERTScore(self.bertscore_model, self.bertscore_layer))
        if self.factkb_model:
            scorers.append(FactKB(self.factkb_model))
        return tuple(scorers)

    @property
    def metrics(self) -> tuple[str, ...]:
        return "rouge_l", *(name for scorer in self.scorers for name in scorer.metrics)

    def get_stop_pattern(self, chat: bool) -> str | None:
        return None if chat else BLANK_LINE_AFTER_TEXT

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        return {"rouge_l": compute_rouge_l(prediction, answers[0])}


def _create_row(record: Record) -> Row:
    article = record["document"]
    return Row(
        id=str(record["id"]),
        question="",
        context=article,
        answers=(record["summary"],),
        group=compute_digest(article),
        reference={"article": article},
    )
