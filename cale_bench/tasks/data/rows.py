"""Builds, filters, splits and samples rows. No result depends on the order of the rows in a file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from cale_bench.tasks.base import Row
from cale_bench.utils.hashing import compute_digest

MAX_CONTEXT_CHARACTERS = 2000
VALIDATION_ROW_COUNT = 500
MIN_GENERIC_CONTEXTS = 10  # a question with this many distinct contexts is generic, whatever their text
CONTEXT_SEPARATOR = "/"  # in a group, between the digests of the question and of the context


@lru_cache(maxsize=2**17)  # enough for SQuAD, whose questions are each looked up several times
def compute_question_group(question: str) -> str:
    """Return a digest of `question` that ignores case, whitespace and final question marks."""
    return compute_digest(question.casefold().rstrip("? \t\n").split())


def make_row(question: str, context: str, answers: Sequence[str], row_id: str | None = None) -> Row:
    """Return a row whose question is stripped of surrounding whitespace."""
    return make_verbatim_row(question.strip(), context, answers, row_id)


def make_verbatim_row(question: str, context: str, answers: Sequence[str], row_id: str | None = None) -> Row:
    """Return a row with `question` unchanged. The default `row_id` is a digest of the content."""
    if isinstance(answers, str):
        raise TypeError(f"the answers to {question!r} are a string, not a list")
    row_id = row_id or compute_digest(question, context, list(answers))[:12]
    return Row(row_id, question, context, tuple(answers), compute_question_group(question))


def deduplicate_ids(rows: Iterable[Row]) -> list[Row]:
    """Append -2, -3, ... to repeated ids. Exact duplicates are part of a benchmark, so they are kept."""
    id_counts: Counter[str] = Counter()
    unique_rows = []
    for row in rows:
        id_counts[row.id] += 1
        occurrence = id_counts[row.id]
        unique_rows.append(row if occurrence == 1 else replace(row, id=f"{row.id}-{occurrence}"))
    return unique_rows


def group_by_context(rows: Sequence[Row]) -> list[Row]:
    """Give a generic question one group for each of its contexts, since those rows are independent."""
    rows_by_question: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        rows_by_question[row.group].append(row)
    generic_groups = {
        group for group, question_rows in rows_by_question.items() if _is_generic(question_rows, len(rows))
    }
    return [
        replace(row, group=f"{row.group}{CONTEXT_SEPARATOR}{compute_digest(row.context)}")
        if row.group in generic_groups
        else row
        for row in rows
    ]


def _is_generic(question_rows: list[Row], total_row_count: int) -> bool:
    """Return whether the rows of one question concern different items, rather than variants of one item."""
    context_count = len({row.context for row in question_rows})
    if context_count == 1:
        return False
    if context_count >= MIN_GENERIC_CONTEXTS or 2 * len(question_rows) >= total_row_count:
        return True
    has_one_answer = len({frozenset(row.answers) for row in question_rows}) == 1
    is_answer_swap = len({row.context.replace(row.answers[0], "") for row in question_rows}) == 1
    return not (has_one_answer or is_answer_swap)


def get_cluster(row: Row) -> str:
    """Return the row's unit of resampling. Without their contexts, one question's rows have one prompt."""
    return row.group if row.context else get_question_level_group(row)


def is_grouped_by_context(row: Row) -> bool:
    return CONTEXT_SEPARATOR in row.group


def get_question_level_group(row: Row) -> str:
    """Return the group that `row` had before `group_by_context`."""
    return row.group.partition(CONTEXT_SEPARATOR)[0]


def filter_by_context_length(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if len(row.context) <= MAX_CONTEXT_CHARACTERS]


def exclude_overlapping_rows(rows: Iterable[Row], other_rows: Sequence[Row]) -> list[Row]:
    """Return the rows that share no question with `other_rows`, which may come from another dataset.

    Two rows that are both grouped by context share a question only if they share the context too.
    """
    all_keys = {key for row in other_rows for key in _list_overlap_keys(row)}
    if not all_keys:
        return list(rows)
    question_keys = {
        key for row in other_rows if not is_grouped_by_context(row) for key in _list_overlap_keys(row)
    }

    def is_overlapping(row: Row) -> bool:
        if is_grouped_by_context(row):
            return row.group in all_keys or not question_keys.isdisjoint(_list_overlap_keys(row))
        return not all_keys.isdisjoint(_list_overlap_keys(row))

    return [row for row in rows if not is_overlapping(row)]


def _list_overlap_keys(row: Row) -> list[str]:
    """Return the group and the question's digest. A row with no question, as in XSum, has only its group."""
    return [row.group, compute_question_group(row.question)] if row.question else [row.group]


def split_holdout_rows(rows: Sequence[Row], holdout_count: int) -> tuple[list[Row], list[Row]]:
    """Return the remaining rows, and about `holdout_count` rows in complete groups. No seed affects this."""
    holdout_groups = {row.group for row in sorted(rows, key=lambda row: row.group)[:holdout_count]}
    remaining_rows = [row for row in rows if row.group not in holdout_groups]
    holdout_rows = [row for row in rows if row.group in holdout_groups]
    return remaining_rows, holdout_rows


def shuffle_rows(rows: Iterable[Row], seed: int) -> list[Row]:
    return sorted(rows, key=lambda row: compute_digest(seed, row.id))
