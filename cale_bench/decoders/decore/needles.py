"""Needle-in-a-haystack rows, on which retrieval heads are detected. All their text is model-written."""

import random
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice
from pathlib import Path

from cale_bench.metrics.rouge import compute_rouge_1_recall
from cale_bench.metrics.scorer import Scores
from cale_bench.tasks.base import DatasetSplits, GenerationTask, Row
from cale_bench.tasks.cale.demo import Demo

# (question, prefix, answer). The needle is the sentence "{prefix} {answer}."
NEEDLES = (
    (
        "What is the best way to spend a morning in Port Averil?",
        "The best way to spend a morning in Port Averil is",
        "to buy a pickled walnut and count the yellow boats from the old salt tower",
    ),
    (
        "What does the night ferry to Skellow carry?",
        "The night ferry to Skellow carries",
        "eleven crates of violin strings, a copper weather vane and two sleeping goats",
    ),
    (
        "Why was the Marrow Street library closed?",
        "The Marrow Street library was closed",
        "because a swarm of bees had built a nest behind the atlas shelves in the attic",
    ),
)
TEMPLATE_TOKEN_COUNT = 200  # tokens reserved for the needle, the question, a chat template and the answer


@dataclass(frozen=True, kw_only=True)
class Needles(GenerationTask):
    """One row for each needle, filler length and insertion depth.

    `needles`, `lengths` and `depths` are the number of values of each. The lengths are evenly spaced from 0
    to `max_length` tokens, and the depths from the start to the end of the filler.
    """

    cache_id = "Needles"
    row_selection_settings = ("needles", "lengths", "max_length", "depths", "context")

    max_new_tokens: int = 50
    needles: int
    lengths: int
    max_length: int
    depths: int

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        """Return rows with no context, because its length depends on the tokenizer. See `fill_contexts`."""
        length_fractions = _list_evenly_spaced_fractions(self.lengths, single_value=1)
        lengths = sorted({round(self.max_length * fraction) for fraction in length_fractions})
        depths = _list_evenly_spaced_fractions(self.depths, single_value=0.5)
        rows = [
            Row(
                id=f"{needle_index}-{length}-{depth:.3f}",
                question=question,
                context="",
                answers=(answer,),
                group=str(needle_index),
                reference={"needle": f"{prefix} {answer}.", "length": length, "depth": depth},
            )
            for needle_index, (question, prefix, answer) in enumerate(NEEDLES[: self.needles])
            for length in lengths
            for depth in (depths if length > 0 else [0.0])
        ]
        return DatasetSplits(test=rows, validation=None)

    def fill_contexts(self, rows: Sequence[Row], count_tokens: Callable[[str], int]) -> list[Row]:
        """Return `rows` with each needle inserted between complete sentences of the demo dataset."""
        filler_sentences = sorted(row.context for row in Demo().load_splits(None).test)
        random.Random(0).shuffle(filler_sentences)
        token_counts = [count_tokens(f" {sentence}") for sentence in filler_sentences]
        sentence_ends = list(accumulate(islice(cycle(token_counts), self.max_length)))

        def fill_context(row: Row) -> Row:
            sentence_count = bisect_right(sentence_ends, row.reference["length"])
            sentences = list(islice(cycle(filler_sentences), sentence_count))
            sentences.insert(round(row.reference["depth"] * len(sentences)), row.reference["needle"])
            return replace(row, context=" ".join(sentences))

        return [fill_context(row) for row in rows]

    def format_user_turn(self, row: Row) -> str:
        return f"{row.context}\n\nAnswer from the text above.\nQuestion: {row.question}\nAnswer:"

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("recall",)

    def get_stop_pattern(self, chat: bool) -> str:
        return r"\S.*\n"

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        return {"recall": compute_rouge_1_recall(prediction, answers[0])}


def _list_evenly_spaced_fractions(count: int, single_value: float) -> list[float]:
    """Return `count` values from 0 to 1 inclusive, or only `single_value` if `count` is 1."""
    return [index / (count - 1) for index in range(count)] if count > 1 else [single_value]
