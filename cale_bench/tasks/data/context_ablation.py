"""Implements `dataset.context`, which replaces or removes the context of each tested row."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from cale_bench.metrics.text import MEMORISED, normalize_answer
from cale_bench.tasks.base import DatasetSplits, Row, Task
from cale_bench.tasks.data.rows import get_question_level_group
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest

MAX_CANDIDATE_PASSAGES = 200  # an answer such as "no" may be in all of them
CONTEXT_ABLATION_NOTES = {
    "irrelevant": "Each row is tested with another row's passage. Fits use the rows' own.",
    "none": "Each row is tested without its context. Fits use the rows' own.",
}


def add_context_ablation_note(task: Task, splits: DatasetSplits) -> DatasetSplits:
    if task.context == "own":
        return splits
    return replace(splits, notes=[*splits.notes, CONTEXT_ABLATION_NOTES[task.context]], as_published=False)


def apply_context_ablation(
    dataset_name: str, task: Task, rows: list[Row], split: Sequence[Row], seed: int
) -> list[Row]:
    """Return `rows` with the contexts that `task.context` selects.

    Passages come from all of `split`, so a row's passage does not depend on which other rows are sampled.
    """
    if task.context == "own":
        return rows
    if not any(row.context for row in split):
        raise BenchError(
            f"dataset.context={task.context} needs contexts, and {dataset_name} has none. "
            f"{task.missing_context_hint}"
        )
    if task.context == "none":
        return [replace(row, context="") for row in rows]
    return _assign_irrelevant_contexts(dataset_name, rows, split, seed)


def _assign_irrelevant_contexts(
    dataset_name: str, rows: Iterable[Row], split: Sequence[Row], seed: int
) -> list[Row]:
    """Give each row that has a context a passage of another question, if possible without the row's answers.

    A passage is relevant to every row of its group: NQ-Swap has one passage for each swap of a question.
    """
    groups_by_passage: dict[str, set[str]] = defaultdict(set)
    for row in split:
        if row.context:
            groups_by_passage[row.context].add(get_question_level_group(row))
    passages = sorted(groups_by_passage, key=lambda passage: compute_digest(seed, passage))
    normalize_passage = cache(normalize_answer)

    def select_passage(row: Row) -> str:
        start = int(compute_digest(seed, row.id), 16)
        rotated_passages = (passages[(start + offset) % len(passages)] for offset in range(len(passages)))
        group = get_question_level_group(row)
        candidates = (passage for passage in rotated_passages if group not in groups_by_passage[passage])
        answers = list(filter(None, map(normalize_answer, (*row.answers, *row.reference.get(MEMORISED, ())))))
        first_candidate = None
        for passage in islice(candidates, MAX_CANDIDATE_PASSAGES):
            if not any(answer in normalize_passage(passage) for answer in answers):
                return passage
            if first_candidate is None:
                first_candidate = passage
        if first_candidate is None:
            raise BenchError(
                f"dataset.context=irrelevant, but {dataset_name} has no passage for row {row.id} except "
                "those of the same question. Add other passages, or use dataset.context=none."
            )
        return first_candidate

    return [replace(row, context=select_passage(row)) if row.context else row for row in rows]
