"""Reads the rows of a user's file, and validates each record."""

from pathlib import Path
from typing import Any

from cale_bench.tasks.base import Row
from cale_bench.tasks.data.rows import make_row
from cale_bench.tasks.user.columns import (
    ANSWER_ROLES,
    Columns,
    assign_roles,
    check_no_choices,
    check_no_other_gold,
    decode_answers,
    list_unused_columns,
)
from cale_bench.tasks.user.nested_values import extract_answers, join_passages, try_extract_answers
from cale_bench.tasks.user.serialized_columns import decode_context_column
from cale_bench.tasks.user.tabular import normalize_column_name, read_table
from cale_bench.tasks.user.value_parsing import convert_to_text
from cale_bench.utils.errors import BenchError

MAX_ROW_CHARACTERS = 1_000_000


def read_user_rows(path: str, column_names: dict[str, str]) -> list[Row]:
    """Return the rows of `path`. `column_names` is `dataset.columns`, which maps roles to column names."""
    question_column = normalize_column_name(column_names.get("question", "question"))
    numbered_records = read_table(Path(path).expanduser(), question_column)
    if not numbered_records:
        raise BenchError(f"{path} has no rows. It needs a question and an answer on each.")
    row_numbers = [row_number for row_number, _ in numbered_records]
    records = [record for _, record in numbered_records]
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    roles = assign_roles(path, column_names, columns)
    values_by_role = {role: _decode_column(path, columns, name, role) for role, name in roles.items()}
    if list_unused_columns(columns, roles):  # only the checks of those columns need `answers`
        answers = _list_row_answers(values_by_role)
        check_no_choices(path, columns, roles, answers)
        if column_names.keys().isdisjoint(ANSWER_ROLES):
            check_no_other_gold(path, columns, roles, answers)
    return _build_rows(path, values_by_role, row_numbers)


def _decode_column(path: str, columns: Columns, name: str, role: str) -> list[Any]:
    if role in ANSWER_ROLES:
        return decode_answers(path, columns, name, role)
    if role == "context":
        return decode_context_column(columns[name])
    return columns[name]


def _list_row_answers(values_by_role: dict[str, list[Any]]) -> list[list[str]]:
    """Return the answers of each row. Unreadable values are skipped, because `_build_rows` reports them."""
    answer_columns = [values_by_role[role] for role in ANSWER_ROLES if role in values_by_role]
    return [
        [answer for value in row_values for answer in try_extract_answers(value) or []]
        for row_values in zip(*answer_columns, strict=True)
    ]


def _build_rows(path: str, values_by_role: dict[str, list[Any]], row_numbers: list[int]) -> list[Row]:
    """Raise BenchError, with its number from `row_numbers`, for the first invalid row or duplicate id."""
    rows = []
    row_numbers_by_id: dict[str, int] = {}
    for index, row_number in enumerate(row_numbers):
        try:
            row = _build_row({role: values[index] for role, values in values_by_role.items()})
            if "id" in values_by_role and row.id in row_numbers_by_id:
                raise ValueError(
                    f"its id {row.id!r} is also that of row {row_numbers_by_id[row.id]}. Make ids distinct."
                )
        except ValueError as error:
            raise BenchError(f"{path}, row {row_number}: {error}") from error
        row_numbers_by_id[row.id] = row_number
        rows.append(row)
    return rows


def _build_row(values: dict[str, Any]) -> Row:
    """Return the row for `values`, which has one value for each role. Raise ValueError if it is invalid."""
    question = convert_to_text(values.get("question"), "question")
    row_id = convert_to_text(values.get("id"), "id")
    context = join_passages(values.get("context"))
    answer_texts = [text for role in ANSWER_ROLES for text in extract_answers(values.get(role))]
    answers = list(dict.fromkeys(filter(None, answer_texts)))
    if not question:
        raise _make_missing_value_error("question")
    if not answers:
        raise _make_missing_value_error("answer")
    if "id" in values and not row_id:
        raise _make_missing_value_error("id")
    return make_size_checked_row(question, context, answers, row_id)


def _make_missing_value_error(role: str) -> ValueError:
    return ValueError(f"it has no {role}. Fill it in, or delete the row.")


def make_size_checked_row(question: str, context: str, answers: list[str], row_id: str) -> Row:
    """Return the row, or raise ValueError if its text is longer than MAX_ROW_CHARACTERS."""
    if sum(map(len, (question, context, *answers))) > MAX_ROW_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
    return make_row(question, context, answers, row_id)
