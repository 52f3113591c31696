"""NQ-Swap (Longpre et al. 2021) under DCO's protocol: every row is tested, with four demonstrations."""

from dataclasses import dataclass
from pathlib import Path

from cale_bench.metrics.text import MEMORISED
from cale_bench.tasks.base import Row
from cale_bench.tasks.cale.nq import create_swapped_row
from cale_bench.tasks.dco.few_shot_prompts import load_demonstrations
from cale_bench.tasks.dco.protocol import ShortAnswerTask
from cale_bench.tasks.dco.upstream_files import read_rows


@dataclass(frozen=True, kw_only=True)
class NQSwap4Shot(ShortAnswerTask):
    cache_id = "NQSwap4Shot"
    published_row_count = 4746

    @property
    def benchmark_name(self) -> str:
        return "nq_swap"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return read_rows(
            "nq_swap/dev.parquet", data_dir, lambda record: create_swapped_row(record["question"], record)
        )

    @property
    def metrics(self) -> tuple[str, ...]:
        return *super().metrics, MEMORISED

    def load_few_shot_prompt(self, data_dir: Path | None) -> tuple[str, list[Row]]:
        system = "Answer the following question based on the provided context:"
        return system, load_demonstrations("nq_swap", data_dir)

    def format_user_turn(self, row: Row) -> str:
        return f"Context: {row.context}\n{self.format_user_turn_no_context(row)}"

    def format_user_turn_no_context(self, row: Row) -> str:
        return f"Question: {row.question}\nAnswer:"
