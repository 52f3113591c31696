"""IFEval (Zhou et al. 2023): prompts with instructions that a program can verify."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cale_bench.metrics.instructions import InstructionFollowingScorer
from cale_bench.metrics.scorer import Scorer, Scores
from cale_bench.store.schema import Sample
from cale_bench.tasks.base import GenerationTask, Row
from cale_bench.tasks.data.rows import make_verbatim_row
from cale_bench.tasks.data.sources import Record
from cale_bench.tasks.dco.protocol import DCOTask
from cale_bench.tasks.dco.upstream_files import read_rows
from cale_bench.utils.errors import BenchError


@dataclass(frozen=True, kw_only=True)
class IFEval(DCOTask, GenerationTask):
    cache_id = "IFEval"
    published_row_count = 541

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shots:
            raise BenchError(
                f"dataset.shots={self.shots}, but IFEval has no answers to show as demonstrations. "
                "Remove the setting."
            )

    @property
    def benchmark_name(self) -> str:
        return "ifeval"

    def load_rows(self, data_dir: Path | None) -> list[Row]:
        return read_rows("ifeval/train.jsonl", data_dir, _create_row)

    def format_user_turn(self, row: Row) -> str:
        return row.question

    @property
    def scorers(self) -> tuple[Scorer, ...]:
        return (InstructionFollowingScorer(),)

    @property
    def metrics(self) -> tuple[str, ...]:
        return InstructionFollowingScorer().metrics

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        return {}

    def compute_sample_weights(self, samples: Iterable[Sample]) -> dict[str, list[float]]:
        """Weight each prompt by its instruction count, so that `inst_acc` is a mean over instructions."""
        instruction_counts = [float(len(sample["reference"]["instructions"])) for sample in samples]
        return {"inst_acc": instruction_counts, "inst_acc_loose": instruction_counts}


def _create_row(record: Record) -> Row:
    instructions = [
        # Arrow pads each instruction's arguments with those of all the others, as None.
        {
            "id": instruction_id,
            "kwargs": {key: value for key, value in arguments.items() if value is not None},
        }
        for instruction_id, arguments in zip(record["instruction_id_list"], record["kwargs"], strict=True)
    ]
    row = make_verbatim_row(record["prompt"], "", [], str(record["key"]))
    return replace(row, reference={"prompt": record["prompt"], "instructions": instructions})
