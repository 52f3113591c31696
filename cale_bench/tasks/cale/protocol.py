"""The protocol of CaLE's datasets: no demonstrations, and as many new tokens as the answer has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from cale_bench.core.component import compute_fingerprint
from cale_bench.tasks.base import GenerationTask, Row
from cale_bench.tasks.first_line import extract_first_line, get_line_end_pattern
from cale_bench.utils.errors import make_unknown_name_error
from cale_bench.utils.hashing import compute_digest


@dataclass(frozen=True, kw_only=True)
class QuestionTask(GenerationTask):
    """A question about a context.

    With `length="gold"` the model generates as many tokens as the gold answer has. With `length="free"` it
    generates one line of at most `max_new_tokens` tokens.
    """

    cache_id = "QuestionTask"
    default_test_row_count: ClassVar[int | None] = 2000
    max_prompt_tokens: ClassVar[int | None] = 2048
    row_selection_settings: ClassVar[tuple[str, ...]] = (
        *GenerationTask.row_selection_settings,
        "subset_metric",
    )
    scoring_settings: ClassVar[Mapping[str, Any]] = {"skip_leading_newlines": False}

    length: Literal["auto", "gold", "free"] = "auto"  # "auto" acts as "gold" until `resolve_defaults`
    max_new_tokens: int = 32
    gold_tokens: Literal["in_prompt", "bare"] = "in_prompt"
    skip_leading_newlines: bool = True
    subset_metric: str | None = None  # None: the main metric

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.subset_metric and self.length != "auto" and self.subset_metric not in self.metrics:
            raise make_unknown_name_error("dataset.subset_metric", self.subset_metric, self.metrics)

    def resolve_defaults(self, chat: bool) -> Self:
        """Resolve `length`. A chat model answers in a sentence, which the gold length would truncate."""
        if self.length != "auto":
            return self
        return replace(self, length="free" if chat else "gold")

    def format_user_turn(self, row: Row) -> str:
        return (
            f"Given the following information:{row.context}\n"
            "Answer the following question based on the given information with one or few words: "
            f"{row.question}\nAnswer:"
        )

    def format_user_turn_no_context(self, row: Row) -> str:
        return (
            "Answer the following question based on your internal knowledge with one or few words: "
            f"{row.question}\nAnswer:"
        )

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("em", "f1", "subspan_em") if self.length == "free" else ("em", "f1")

    @property
    def fit_metrics(self) -> tuple[str, ...]:
        """A free-length answer is often a sentence, so exact match may be 0 for every candidate."""
        return ("subspan_em", "f1", "em") if self.length == "free" else ("em",)

    def get_subset_metric(self) -> str:
        return self.subset_metric or self.main_metric

    def get_stop_pattern(self, chat: bool) -> str | None:
        return get_line_end_pattern(self.skip_leading_newlines) if self.length == "free" else None

    def extract_prediction(self, output: str) -> str:
        if self.length == "free":
            return extract_first_line(output, self.skip_leading_newlines)
        return output.strip()

    @property
    def cache_key(self) -> str:
        unused_setting = "gold_tokens" if self.length == "free" else "max_new_tokens"
        return compute_fingerprint(
            self, excluded_fields=(*self.row_selection_settings, *self.scoring_settings, unused_setting)
        )

    @property
    def scoring_key(self) -> dict[str, Any]:
        key = super().scoring_key
        if not self.get_stop_pattern(chat=False):  # the output is not truncated at a newline
            key.pop("skip_leading_newlines", None)
        return key


@dataclass(frozen=True, kw_only=True)
class CompletionTask(QuestionTask):
    """The question is the start of a sentence, and the model finishes it."""

    cache_id = "CompletionTask"
    is_completion = True

    def format_user_turn(self, row: Row) -> str:
        return f"{row.context} {row.question}"

    def format_user_turn_no_context(self, row: Row) -> str:
        return row.question

    def rewrite_as_opinion(self, row: Row) -> Row:
        return replace(super().rewrite_as_opinion(row), question=f"In Bob's opinion, {row.question}")

    @property
    def metrics(self) -> tuple[str, ...]:
        """A free-length completion continues past its answer, so it is rarely an exact match."""
        return ("subspan_em", "em", "f1") if self.length == "free" else ("em",)

    @property
    def cache_key(self) -> str:
        """Cached fit measurements store the first metric, so the key includes it unless it is `em`."""
        if self.metrics[0] == "em":
            return super().cache_key
        return compute_digest(super().cache_key, self.metrics[0])
