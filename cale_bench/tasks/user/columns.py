"""Assigns the columns of a user's file to roles, and rejects a file whose unused columns change the task."""

import re
import string
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cale_bench.tasks.user.literals import parse_literal
from cale_bench.tasks.user.nested_values import list_leaves, try_extract_answers
from cale_bench.tasks.user.serialized_columns import decode_answer_column
from cale_bench.tasks.user.tabular import normalize_column_name
from cale_bench.tasks.user.value_parsing import is_blank
from cale_bench.utils.errors import BenchError

ROLES = ("question", "answer", "answers", "context", "id")
ANSWER_ROLES = ("answer", "answers")
FORMATS_WITH_LISTS = (".json", ".jsonl", ".parquet")

# These patterns match a column name from which everything but letters and digits is removed.
GOLD_COLUMN = re.compile(
    r"(groundtruth|gt|gold|golden|goldstandard|reference|expected|target|ideal|truth)"
    r"(answer|output|response|label|text)?s?"
    r"|(correct|true|right|ref)(answer|response)s?|answers?(gold|gt|groundtruth)"
)
CHOICES_COLUMN = re.compile(
    r"(answer|mc|mcq|multiple)?(choices|options)(list|text)?|(choice|option)list|multiplechoice"
    r"|answercandidates|candidateanswers|endings|distractors|mc[12]targets"
)
# One column for each choice. A single such column is not multiple choice.
SINGLE_CHOICE_COLUMN = re.compile(r"(choice|option|opt|ending|distractor)([a-j]|\d+)")
# These names are also used for operands and retrieved passages, so the answers are checked too.
AMBIGUOUS_CHOICES_COLUMN = re.compile(r"candidates|alternatives")
AMBIGUOUS_SINGLE_CHOICE_COLUMN = re.compile(r"(op|ans|answer|candidate|alternative)([a-j]|\d+)|[a-j]")
CHECKED_COLUMNS = (
    GOLD_COLUMN,
    CHOICES_COLUMN,
    SINGLE_CHOICE_COLUMN,
    AMBIGUOUS_CHOICES_COLUMN,
    AMBIGUOUS_SINGLE_CHOICE_COLUMN,
)

type Columns = dict[str, list[Any]]  # by column name, one value for each row


def is_checked_column(name: str) -> bool:
    """Return whether the checks in this module read the values of the column, although it has no role."""
    return any(_matches_name(pattern, name) for pattern in CHECKED_COLUMNS)


def assign_roles(path: str, column_names: dict[str, str], columns: Columns) -> dict[str, str]:
    """Return the column name for each role. `column_names` is `dataset.columns`."""
    mapped_roles = {role: normalize_column_name(name) for role, name in column_names.items()}
    for role, name in mapped_roles.items():
        if name not in columns:
            raise BenchError(f"dataset.columns.{role}={name}, but {path} has only: {', '.join(columns)}.")
    is_answer_mapped = not mapped_roles.keys().isdisjoint(ANSWER_ROLES)
    default_roles = [
        role
        for role in ROLES
        if role in columns
        and role not in mapped_roles.values()
        and not (is_answer_mapped and role in ANSWER_ROLES)
    ]
    roles = {role: role for role in default_roles} | mapped_roles
    if "question" not in roles:
        raise _make_missing_column_error(path, columns, "question")
    if roles.keys().isdisjoint(ANSWER_ROLES):
        raise _make_missing_column_error(path, columns, "answer")
    return roles


def _make_missing_column_error(path: str, columns: Columns, role: str) -> BenchError:
    return BenchError(
        f"{path} has no {role} column among: {', '.join(columns)}. Name it with dataset.columns.{role}=NAME."
    )


def decode_answers(path: str, columns: Columns, name: str, role: str) -> list[Any]:
    """Return the values of the column `name`, with serialized lists and dicts parsed."""
    return decode_answer_column(
        columns[name],
        _format_name(name),
        is_list_column=role == "answers",
        format_has_lists=Path(path).suffix.lower() in FORMATS_WITH_LISTS,
    )


def check_no_choices(
    path: str, columns: Columns, roles: dict[str, str], answers: Sequence[Sequence[str]]
) -> None:
    """Raise BenchError for a multiple-choice file. `answers` has the answers of each row."""
    unused_names = list_unused_columns(columns, roles)
    names = [name for name in unused_names if _matches_name(CHOICES_COLUMN, name)]
    per_choice_names = [name for name in unused_names if _matches_name(SINGLE_CHOICE_COLUMN, name)]
    if len(per_choice_names) > 1:
        names += per_choice_names
    if not names:
        names = _find_ambiguous_choice_columns(columns, unused_names, answers)
    if names:
        raise BenchError(
            f"{path} has choices in {', '.join(map(repr, names))}, and multiple choice is not supported: "
            "the model would not see them. To score free generation, replace any index or letter in the "
            "answer column with that choice's text, add the choices to the question if it needs them, "
            f"and delete {'those columns' if len(names) > 1 else 'that column'}."
        )


def check_no_other_gold(
    path: str, columns: Columns, roles: dict[str, str], answers: Sequence[Sequence[str]]
) -> None:
    """Raise BenchError if a column such as `ground_truth` has a value that its row's `answers` lack."""
    answer_role = "answer" if "answer" in roles else "answers"
    for name in list_unused_columns(columns, roles):
        if not _matches_name(GOLD_COLUMN, name):
            continue
        gold_values = decode_answers(path, columns, name, answer_role)
        if not all(map(_is_among_answers, gold_values, answers, strict=True)):
            raise BenchError(
                f"{path} has the columns {answer_role!r} and {_format_name(name)!r}, which differ, and "
                f"either could be the gold answer. Pass dataset.columns.answer={_format_name(name)} "
                f"or dataset.columns.{answer_role}={answer_role}."
            )


def _is_among_answers(value: Any, answers: Sequence[str]) -> bool:
    texts = try_extract_answers(value)
    return texts is not None and set(map(str.casefold, texts)) <= set(map(str.casefold, answers))


def _find_ambiguous_choice_columns(
    columns: Columns, unused_names: list[str], answers: Sequence[Sequence[str]]
) -> list[str]:
    """Return the column, or the columns with one prefix, from which most rows' answers select a choice."""
    names_by_prefix = defaultdict(list)
    for name in unused_names:
        if _matches_name(AMBIGUOUS_CHOICES_COLUMN, name):
            if _are_answers_selections(list(map(_list_choices, columns[name])), answers, [name]):
                return [name]
        elif match := AMBIGUOUS_SINGLE_CHOICE_COLUMN.fullmatch(_remove_separators(name)):
            names_by_prefix[match[1]].append(name)
    for names in names_by_prefix.values():
        choices = list(zip(*(columns[name] for name in names), strict=True))
        if len(names) > 1 and _are_answers_selections(choices, answers, names):
            return names
    return []


def _list_choices(value: Any) -> list[Any]:
    """Return the items of a list or a dict, which may be serialized, or of delimited text."""
    if isinstance(value, str):
        literal = parse_literal(value)
        value = literal.value if literal else re.split(r"[|;,\n]", value)
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    return list_leaves(value)


def _are_answers_selections(
    choices: Sequence[Sequence[Any]], answers: Sequence[Sequence[str]], names: list[str]
) -> bool:
    """Return whether most rows have an answer that is a choice's text, index, letter or column name."""
    name_labels = set(map(_remove_separators, names))
    match_count = 0
    for row_choices, row_answers in zip(choices, answers, strict=True):
        labels = {text for choice in row_choices for text in try_extract_answers(choice) or []}
        if labels or any(isinstance(choice, dict) for choice in row_choices):
            labels.update(name_labels, string.ascii_lowercase[: len(row_choices)])
            labels.update(map(str, range(len(row_choices) + 1)))  # 0-based or 1-based
        if not set(map(_normalize_label, labels)).isdisjoint(map(_normalize_label, row_answers)):
            match_count += 1
    return match_count > len(answers) / 2


def _normalize_label(text: str) -> str:
    """Map "(B)" to "b", "ans_1" to "ans1", and "1.0" from a float column to "1"."""
    return text.casefold().removesuffix(".0").strip("().").replace("_", "")


def list_unused_columns(columns: Columns, roles: dict[str, str]) -> list[str]:
    """Return the names of the checked columns that have no role and are not empty."""
    return [
        name
        for name, values in columns.items()
        if name not in roles.values()
        and is_checked_column(name)
        and not all(is_blank(leaf) or leaf == "[]" for leaf in list_leaves(values))
    ]


def _matches_name(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.fullmatch(_remove_separators(name)) is not None


def _remove_separators(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _format_name(name: str) -> str:
    """Return `name` as one shell word. `normalize_column_name` treats underscores and spaces alike."""
    return name.replace(" ", "_")
