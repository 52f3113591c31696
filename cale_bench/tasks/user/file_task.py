"""The task for a user's file. Every row is tested, so there is no length filter, and fits use folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from cale_bench.metrics.scorer import Scores
from cale_bench.tasks.base import DatasetSplits, Row
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.tasks.data.rows import deduplicate_ids, get_question_level_group, group_by_context
from cale_bench.tasks.user.columns import ROLES
from cale_bench.tasks.user.row_reader import read_user_rows
from cale_bench.tasks.user.templates import (
    TEMPLATE_PLACEHOLDERS,
    check_placeholders,
    list_placeholders,
    render_template,
)
from cale_bench.utils.errors import BenchError, make_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class UserFile(QuestionTask):
    cache_id = "UserFile"
    default_test_row_count = None
    max_prompt_tokens = None
    row_selection_settings = (
        *QuestionTask.row_selection_settings,
        "path",
        "columns",
        "group_by",
        *TEMPLATE_PLACEHOLDERS,
    )
    scoring_settings: ClassVar[Mapping[str, Any]] = {
        **QuestionTask.scoring_settings,
        "normalization": "squad",
    }
    missing_context_hint = "Add a context column, or name yours with dataset.columns.context=NAME."

    path: str
    columns: dict[str, str] = field(default_factory=dict)
    length: Literal["auto", "gold", "free"] = "free"
    template: str | None = None
    template_no_context: str | None = None  # None: `template` with an empty context
    system: str | None = None
    normalization: Literal["unicode", "squad"] = "unicode"
    group_by: Literal["auto", "question"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        unknown_roles = [role for role in self.columns if role not in ROLES]
        if unknown_roles:
            valid_settings = [f"dataset.columns.{role}" for role in ROLES]
            raise make_unknown_name_error("setting", f"dataset.columns.{unknown_roles[0]}", valid_settings)
        for setting_name in TEMPLATE_PLACEHOLDERS:
            template = getattr(self, setting_name)
            if template:
                check_placeholders(setting_name, template)

    def resolve_defaults(self, chat: bool) -> Self:
        return replace(self, length="free") if self.length == "auto" else self

    def load_splits(self, data_dir: Path | None) -> DatasetSplits:
        rows = read_user_rows(self.path, self.columns)
        if self.group_by == "auto":
            rows = group_by_context(rows)
        notes = []
        no_context_count = sum(not row.context for row in rows)
        if no_context_count:
            notes.append(
                f"{no_context_count} of {len(rows)} rows have no context, so are asked closed-book, "
                "without contrast. If it is in another column, pass dataset.columns.context=NAME."
            )
        return DatasetSplits(deduplicate_ids(rows), validation=None, notes=notes)

    def format_user_turn(self, row: Row) -> str:
        if not row.context:
            return self.format_user_turn_no_context(row)
        if not self.template:
            return super().format_user_turn(row)
        return render_template(self.template, context=row.context, question=row.question)

    def format_user_turn_no_context(self, row: Row) -> str:
        if self.template_no_context:
            return render_template(self.template_no_context, question=row.question)
        if self.template:
            return render_template(self.template, context="", question=row.question).lstrip()
        return super().format_user_turn_no_context(row)

    def compute_row_key(self, row: Row) -> str:
        """Also raise BenchError if `row` has a context that `template` would drop.

        The check is here because every row is keyed, with its final context, before it is run.
        """
        if row.context and self.template and "context" not in list_placeholders(self.template):
            raise BenchError(
                f"dataset.template has no {{context}}, but row {row.id} has one. "
                "Put it where the context goes, or pass dataset.context=none."
            )
        # The group affects no output, so every `group_by` gives the same key.
        return super().compute_row_key(replace(row, group=get_question_level_group(row)))

    def get_system_message(self, row: Row) -> str:
        return render_template(self.system) if self.system else row.system

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("em", "f1", "subspan_em")

    @property
    def fit_metrics(self) -> tuple[str, ...]:
        return self.metrics if self.length == "gold" else super().fit_metrics

    def score_prediction(self, prediction: str, answers: Sequence[str]) -> Scores:
        if self.normalization == "squad":
            return super().score_prediction(prediction, answers)
        # Imported here, because compiling its patterns would slow the start of every other command.
        from cale_bench.metrics.unicode_text import compute_unicode_scores

        return compute_unicode_scores(self.metrics, prediction, answers)
