"""Decides which strings of a column are serialized answers or passages, and replaces them with their values.

A cell such as ['a', 'b'] could be either a list or text, so the decision also uses the column's other cells.
Each function returns the column with `UnreadableValue` for each cell that must be rejected.
"""

import re
from collections.abc import Sequence
from typing import Any

from cale_bench.tasks.user.literals import ParsedLiteral, parse_literal
from cale_bench.tasks.user.nested_values import (
    PASSAGE_KEYS,
    is_answer_dict,
    is_string,
    join_passages,
    list_leaves,
)
from cale_bench.tasks.user.value_parsing import CONTAINER_TYPES, UnreadableValue, is_blank

# The start of a repr that `parse_literal` rejects because it is truncated, or has objects of other classes.
ANSWER_REPR_PREFIX = re.compile(
    r"\[?\{'(text|value|aliases)': |\[?array\(\[|\[(Decimal|Timestamp|datetime\.\w+)\("
)
CONTEXT_REPR_PREFIX = re.compile(r"\[\{'\w+': |\[Document\(")
ABBREVIATED_VALUE = UnreadableValue(
    "is an array abbreviated with `...`, so items are missing. Export the data again as JSONL or Parquet."
)


def decode_answer_column(
    values: Sequence[Any], name: str, *, is_list_column: bool, format_has_lists: bool
) -> list[Any]:
    """Return `values`, the cells of the column `name`, with serialized answers parsed.

    `is_list_column` is true for the role `answers`, and `format_has_lists` for JSON and Parquet.
    """
    literals = _parse_strings(values)
    parsed_literals = [literal for literal in literals.values() if literal]
    has_plain_text = len(parsed_literals) < len(literals)
    is_serialized = not has_plain_text and (is_list_column or any(map(_is_answer_container, parsed_literals)))
    may_be_number_lists = (
        not has_plain_text
        and not format_has_lists
        and all(isinstance(literal.value, list) and not literal.is_abbreviated for literal in parsed_literals)
    )
    list_hint = "" if has_plain_text else f" If every cell is a list, pass dataset.columns.answers={name}."
    decoded = list(values)
    for index, literal in literals.items():
        text = values[index].strip()
        has_list_prefix = text.startswith("[" if is_list_column else ('["', "['"))
        if literal is None:
            if has_list_prefix or ANSWER_REPR_PREFIX.match(text):
                decoded[index] = UnreadableValue(
                    f'{text[:60]!r} is not a JSON list or a Python repr. Write answers as ["one", "two"].'
                )
        elif is_serialized or has_list_prefix or _has_dataset_layout(literal):
            decoded[index] = ABBREVIATED_VALUE if literal.is_abbreviated else literal.value
        elif may_be_number_lists or _has_answer_strings(literal):
            decoded[index] = UnreadableValue(
                f"{text[:60]!r} could be a list of answers or the text of one. Write the cell as a JSON list "
                'of strings: ["1", "2"] is two answers, and ["[1, 2]"] is one.' + list_hint
            )
        elif not format_has_lists and _has_nested_dict(literal):
            decoded[index] = UnreadableValue(
                f"{text[:60]!r} could be an object that contains answers or the text of one. Write answers "
                'as ["one", "two"]. To keep the object as text, save it as a string in a JSONL file.'
            )
    return decoded


def decode_context_column(values: Sequence[Any]) -> list[Any]:
    """Return `values` with serialized passages parsed. A JSON document that is not passages stays text."""
    literals = _parse_strings(values)
    parsed_literals = [literal for literal in literals.values() if literal]
    passage_indices = {index for index, literal in literals.items() if literal and _has_passages(literal)}
    has_documents = any(
        literal and literal.syntax == "json" and index not in passage_indices and list_leaves(literal.value)
        for index, literal in literals.items()
    )
    is_serialized = len(parsed_literals) == len(literals) and not has_documents
    decoded = list(values)
    for index, literal in literals.items():
        if literal is None:
            if CONTEXT_REPR_PREFIX.match(values[index]):
                decoded[index] = UnreadableValue(
                    f"{values[index][:60]!r} is a Python repr that cannot be parsed. "
                    'Write the passages as a JSON list of strings, such as ["one", "two"].'
                )
        elif literal.value in ([], ()) and is_serialized:
            decoded[index] = None
        elif index not in passage_indices or (has_documents and literal.syntax == "json"):
            continue
        elif is_serialized or literal.syntax == "numpy":
            decoded[index] = ABBREVIATED_VALUE if literal.is_abbreviated else literal.value
        else:
            decoded[index] = UnreadableValue(
                f"{values[index][:60]!r} could be a list of passages or text, as other rows have plain text. "
                'Write every context as a JSON list of strings, such as ["one passage"].'
            )
    return decoded


def _parse_strings(values: Sequence[Any]) -> dict[int, ParsedLiteral | None]:
    """Map the index of each non-blank string to its parsed value, or to None if it is plain text."""
    return {
        index: parse_literal(value)
        for index, value in enumerate(values)
        if isinstance(value, str) and not is_blank(value)
    }


def _has_answer_strings(literal: ParsedLiteral) -> bool:
    return any(is_string(leaf) or is_answer_dict(leaf) for leaf in list_leaves(literal.value))


def _has_nested_dict(literal: ParsedLiteral) -> bool:
    """Return whether a dict in `literal` has a value that is not a scalar."""
    dicts = [leaf for leaf in list_leaves(literal.value) if isinstance(leaf, dict)]
    return any(isinstance(value, CONTAINER_TYPES) for leaf in dicts for value in leaf.values())


def _is_answer_container(literal: ParsedLiteral) -> bool:
    """Return whether `literal` contains answers, rather than being one.

    Intervals, coordinates and JSON objects are plausible answers, so they do not qualify.
    """
    if literal.syntax == "numpy" or _has_answer_strings(literal):
        return True
    if isinstance(literal.value, tuple) and len(literal.value) == 1:
        return True
    return literal.syntax == "python" and any(isinstance(leaf, dict) for leaf in list_leaves(literal.value))


def _has_dataset_layout(literal: ParsedLiteral) -> bool:
    """Return whether this is SQuAD's or TriviaQA's layout, which is unambiguous even beside plain text."""
    return any(
        is_answer_dict(leaf) and ("answer_start" in leaf or "aliases" in leaf)
        for leaf in list_leaves(literal.value)
    )


def _has_passages(literal: ParsedLiteral) -> bool:
    """Return False for a list of numbers, and for a document that belongs in the prompt verbatim."""
    leaves = list_leaves(literal.value)
    dicts = [leaf for leaf in leaves if isinstance(leaf, dict)]
    if not dicts:
        return any(map(is_string, leaves))
    if literal.syntax != "json":
        is_flat_dict = isinstance(literal.value, dict) and not _has_nested_dict(literal)
        return not is_flat_dict or literal.syntax == "numpy" or any(key in dicts[0] for key in PASSAGE_KEYS)
    if isinstance(literal.value, dict) and not any(
        isinstance(literal.value.get(key), list) for key in PASSAGE_KEYS
    ):
        return False
    try:
        join_passages(literal.value)
    except ValueError:
        return False
    return True
