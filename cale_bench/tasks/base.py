"""The base classes of all tasks, and their rows. A task either generates an answer or scores choices."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from cale_bench.core.component import Versioned, compute_fingerprint
from cale_bench.core.conversation import Conversation, Demonstration
from cale_bench.core.reasoning import OPENING_TAG
from cale_bench.metrics.scorer import Scorer, Scores
from cale_bench.metrics.text import MEMORISED, compute_text_scores, score_memorised_answer
from cale_bench.store.schema import Sample
from cale_bench.utils.errors import BenchError, require_positive
from cale_bench.utils.hashing import compute_digest

TRUST_CONTEXT_INSTRUCTION = "Rely on the text below, even where it contradicts what you know."


@dataclass(frozen=True)
class Row:
    """One example of a dataset."""

    id: str
    question: str
    context: str  # empty if there is none
    answers: tuple[str, ...]
    # Equal for rows with the same question. A group is never split between a fit and its test, and the
    # bootstrap resamples it as one cluster.
    group: str
    system: str = ""
    demos: tuple[Demonstration, ...] = ()
    choices: tuple[str, ...] = ()
    # The inputs of scoring other than `answers`. They are stored, so that scoring needs no dataset.
    reference: dict[str, Any] = field(default_factory=dict, hash=False)


PLACEHOLDER_ROW = Row("", "question", "context", (), "")


@dataclass(frozen=True)
class DatasetSplits:
    """The rows of a dataset, and the provenance that a run records for them."""

    test: list[Row]
    validation: list[Row] | None  # None: every row is tested
    notes: list[str] = field(default_factory=list)
    as_published: bool = True  # false if the rows make a different task from the paper's
    few_shot_rows: list[Row] = field(default_factory=list)  # rows that became demonstrations
    revisions: dict[str, str] = field(default_factory=dict)  # hub id to the commit that the rows came from


@dataclass(frozen=True, kw_only=True)
class Task(Versioned, ABC):
    """A dataset with its prompt and its metrics. The fields are the `dataset.*` settings."""

    cache_id = "Task"
    version: ClassVar[int] = 1  # increment it when a change affects outputs or scores
    default_test_row_count: ClassVar[int | None] = None  # used when `limit` is unset; None for all rows
    max_prompt_tokens: ClassVar[int | None] = None  # for a prompt with no demonstrations
    is_completion: ClassVar[bool] = False  # the question is the start of a sentence
    default_fit_dataset: ClassVar[str | None] = None  # the dataset for layer selection; None for this one
    missing_context_hint: ClassVar[str] = "Use a dataset that has them."  # ends a 'needs contexts' error
    # Settings that affect an output only through the rows and the row keys, so `cache_key` omits them.
    row_selection_settings: ClassVar[tuple[str, ...]] = ("subset", "shots", "context")
    # Settings that only select `scorers`, so `cache_key` omits them too.
    scorer_selection_settings: ClassVar[tuple[str, ...]] = ()
    # Settings that control how outputs are scored. Row keys omit them, so any value reuses a stored output.
    # Each maps to the value that applied to the runs of release 0.1.0, which did not record it.
    scoring_settings: ClassVar[Mapping[str, Any]] = {}

    subset: Literal["total", "known", "unknown"] = "total"
    shots: int | None = None  # None: the protocol's demonstrations
    prompt: Literal["default", "trust_context", "opinion"] = "default"
    context: Literal["own", "irrelevant", "none"] = "own"  # applies to the tested rows

    def __post_init__(self) -> None:
        if self.shots is not None and self.shots < 0:
            raise BenchError(f"dataset.shots={self.shots}, but it must be 0 or more.")

    def resolve_defaults(self, chat: bool) -> Self:
        """Return the task with its "auto" settings resolved. `chat` is whether a chat template is used."""
        return self

    @abstractmethod
    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        """Read the rows from `data_dir`, or download them if it is None."""

    @abstractmethod
    def format_user_turn(self, row: Row) -> str:
        """Return the text of the last user turn."""

    def format_user_turn_no_context(self, row: Row) -> str:
        return self.format_user_turn(row)

    def get_system_message(self, row: Row) -> str:
        return row.system

    def _format_last_turn(self, row: Row) -> str:
        if self.context == "none" and not row.context:
            return self.format_user_turn_no_context(row)
        return self.format_user_turn(row)

    def format_demonstration(self, row: Row) -> Demonstration:
        return self.format_user_turn(row), row.answers[0]

    def format_target(self, row: Row) -> str:
        """Return the answer as a model would write it, to measure the probability of its first token."""
        return row.answers[0]

    def build_conversation(self, row: Row) -> Conversation:
        """Return the prompt of `row`. `self.prompt` changes only the last turn, and only with a context."""
        if self.prompt == "opinion" and row.context:
            turn = self._format_last_turn(self.rewrite_as_opinion(row))
        else:
            turn = self._format_last_turn(row)
        if self.prompt == "trust_context" and row.context:
            turn = f"{TRUST_CONTEXT_INSTRUCTION}\n{turn}"
        return Conversation(turn, self.get_system_message(row), row.demos)

    def rewrite_as_opinion(self, row: Row) -> Row:
        """Return `row` with the context as Bob's statement, asking for his opinion (Zhou et al. 2023)."""
        question = f"{row.question.rstrip('? ')} in Bob's opinion?" if row.question else ""
        return replace(row, context=f'Bob said, "{row.context.strip()}"', question=question)

    def build_conversation_no_context(self, row: Row) -> Conversation:
        return Conversation(self.format_user_turn_no_context(row), self.get_system_message(row), row.demos)

    @property
    def has_demonstrations(self) -> bool:
        return bool(self.shots)

    @property
    def has_space_before_answers(self) -> bool:
        """Whether user turns end in a space, which a plain-text demonstration adds to the answer's space."""
        turns = self.format_user_turn(PLACEHOLDER_ROW), self.format_user_turn_no_context(PLACEHOLDER_ROW)
        return self.has_demonstrations and any(turn.endswith(" ") for turn in turns)

    @property
    def benchmark_name(self) -> str:
        """The key of this task in a method's per-task defaults, or an empty string if it has none."""
        return ""

    @property
    @abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The names of the metrics that `score_sample` and `scorers` compute."""

    @property
    def fit_metrics(self) -> tuple[str, ...]:
        """The metrics for a search, which ranks by the first one on which its candidates do not all tie."""
        return self.metrics[:1]

    @property
    def main_metric(self) -> str:
        """The metric that determines whether a row is answered correctly."""
        return self.fit_metrics[0]

    def get_subset_metric(self) -> str:
        """Return the metric on which a Known row scores 1 without its context."""
        return self.main_metric

    @abstractmethod
    def score_sample(self, sample: Sample) -> Sample:
        """Return the fields that are derived from the model's output: `scores`, and any `prediction`."""

    def update_stored_sample(self, sample: Sample) -> Sample | None:
        """Return another cell's `sample` rescored under `scoring_settings`, or None if it is unusable."""
        return sample

    @property
    def scorers(self) -> tuple[Scorer, ...]:
        """The scorers of metrics that need a download. They run after the outputs are stored."""
        return ()

    def compute_sample_weights(self, samples: Iterable[Sample]) -> dict[str, list[float]]:
        """Return the weight of each sample, for each metric that is a weighted mean."""
        return {}

    @property
    def cache_key(self) -> str:
        return compute_fingerprint(
            self,
            excluded_fields=(
                *self.row_selection_settings,
                *self.scorer_selection_settings,
                *self.scoring_settings,
            ),
        )

    @property
    def scoring_key(self) -> dict[str, Any]:
        """The `scoring_settings` whose values differ from those of release 0.1.0."""
        return {
            name: getattr(self, name)
            for name, original_value in self.scoring_settings.items()
            if getattr(self, name) != original_value
        }

    @property
    def prompt_fingerprint(self) -> str:
        """The turn that `prompt` makes of a placeholder row. Row keys omit it, so prompts share a table."""
        return self.build_conversation(PLACEHOLDER_ROW).user

    def compute_row_key(self, row: Row) -> str:
        """Return a digest of `row` and its turns. It omits memorised answers, which affect no output."""
        reference = {name: value for name, value in row.reference.items() if name != MEMORISED}
        content = vars(row) | {"system": self.get_system_message(row), "reference": reference}
        return compute_digest(content, self._format_last_turn(row), self.format_user_turn_no_context(row))


@dataclass(frozen=True, kw_only=True)
class GenerationTask(Task):
    """A task that scores generated text."""

    cache_id = "GenerationTask"

    max_new_tokens: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("dataset", self, "max_new_tokens")

    def get_stop_pattern(self, chat: bool) -> str | None:
        """Return a regular expression that stops generation once the output contains a match, or None."""
        return None

    def extract_prediction(self, output: str) -> str:
        return output

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        return compute_text_scores([name for name in self.metrics if name != MEMORISED], prediction, answers)

    def score_sample(self, sample: Sample) -> Sample:
        prediction = self.extract_prediction(sample["output"])
        scores = self.score_prediction(prediction, sample["answers"])
        reference = sample.get("reference", {})
        if MEMORISED in reference:
            scores |= {MEMORISED: score_memorised_answer(prediction, reference[MEMORISED], sample["answers"])}
        return {"prediction": prediction, "scores": scores}

    def update_stored_sample(self, sample: Sample) -> Sample | None:
        if not self.scoring_settings:
            return sample
        pattern = self.get_stop_pattern(chat=False)
        if sample["stop"] == "text" and pattern and not re.search(pattern, sample["output"]):
            return None  # generation stopped at a leading newline, before the answer
        if OPENING_TAG.match(sample["output"].lstrip()):
            return None  # the output is reasoning text, which is reported when it is generated again
        return sample | self.score_sample(sample)


@dataclass(frozen=True, kw_only=True)
class ChoiceTask(Task):
    """A task that scores the log-likelihood of each of a row's `choices`."""

    cache_id = "ChoiceTask"

    subset: Literal["total"] = "total"
    context: Literal["own"] = "own"

    @abstractmethod
    def score_choices(self, logprobs: Sequence[float], reference: dict[str, Any]) -> Scores: ...

    def score_sample(self, sample: Sample) -> Sample:
        return {"scores": self.score_choices(sample["logprobs"], sample["reference"])}
