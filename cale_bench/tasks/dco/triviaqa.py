"""TriviaQA (Joshi et al. 2017): the unfiltered validation questions, closed book."""

from dataclasses import dataclass
from pathlib import Path

from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.few_shot_prompts import load_demonstrations
from cale_bench.tasks.dco.protocol import ShortAnswerTask
from cale_bench.tasks.dco.upstream_files import read_rows


@dataclass(frozen=True, kw_only=True)
class TriviaQA(ShortAnswerTask):
    cache_id = "TriviaQA"
    published_row_count = 11313

    @property
    def benchmark_name(self) -> str:
        return "triviaqa"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return read_rows("triviaqa/validation.parquet", data_dir, _create_row)

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        return "Answer the given question.", load_demonstrations("triviaqa", data_dir)

    def format_user_turn(self, row: Row) -> str:
        return f"Question: {row.question}\nAnswer:"


def _create_row(record: Record) -> Row:
    """Put the canonical answer first, so that a demonstration does not answer with an obscure alias."""
    answer = record["answer"]
    aliases = sorted(answer["aliases"], key=lambda alias: alias != answer["value"])
    return make_verbatim_row(record["question"], "", aliases)
