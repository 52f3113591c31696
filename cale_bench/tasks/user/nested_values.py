"""Extracts the answers or the passages from a nested value, whichever file format it came from."""

import re
from numbers import Number
from typing import Any

from cale_bench.tasks.user.value_parsing import (
    CONTAINER_TYPES,
    SEQUENCE_TYPES,
    NumberText,
    convert_to_text,
    is_blank,
)

PASSAGE_KEYS = (
    "text",
    "sentences",
    "content",
    "contents",
    "page_content",
    "passage",
    "passage_text",
    "paragraph_text",
)
# The keys of a retrieved passage that are not for the prompt. Any other key may have content.
METADATA_KEY = re.compile(
    r"(\w+_)?(id|idx|index|rank|score|url|source)|_id|(doc|p)id|metadata"
    r"|has_?answer|is_?(gold|selected|supporting)"
)


def list_items(value: Any) -> list[Any]:
    """Return the items of a sequence or a set, or `[value]` for any other value."""
    if isinstance(value, set):
        return sorted(value)
    return list(value) if isinstance(value, SEQUENCE_TYPES) else [value]


def list_leaves(value: Any) -> list[Any]:
    """Flatten nested sequences and sets. A dict is a leaf."""
    leaves = []
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, (*SEQUENCE_TYPES, set)):
            stack.extend(reversed(list_items(item)))
        else:
            leaves.append(item)
    return leaves


def is_string(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, NumberText)


def is_answer_dict(value: Any) -> bool:
    """Return whether `value` is a dict in SQuAD's or TriviaQA's layout.

    The key "value" alone does not qualify: {"value": 3, "unit": "kg"} is not TriviaQA's layout.
    """
    return isinstance(value, dict) and ("text" in value or "aliases" in value)


def extract_answers(value: Any) -> list[str]:
    """Return the text of each answer in `value`, with an empty string for a blank one."""
    if not isinstance(value, CONTAINER_TYPES):
        return [convert_to_text(value, "answer")]
    _check_inner_sequences(value, "answer")
    answers = []
    for leaf in list_leaves(value):
        if is_answer_dict(leaf):
            keys = ("text", "aliases") if "text" in leaf else ("value", "aliases")
            for key in keys:
                answers += extract_answers(list_items(leaf.get(key)))
        elif isinstance(leaf, dict):
            raise ValueError(
                f"its answer is stored as {str(leaf)[:60]}, which has neither 'text' nor 'aliases'. "
                'Store answers as ["one", "two"].'
            )
        elif isinstance(leaf, NumberText) and leaf.is_float_repr():  # [1931.0], as from a float column
            answers.append(convert_to_text(float(leaf), "answer"))
        else:
            answers.append(convert_to_text(leaf, "answer"))
    return answers


def _check_inner_sequences(value: Any, role: str) -> None:
    """Raise ValueError for pairs such as (answer, offset), whose number would be read as text."""
    for item in list_items(value):
        if not isinstance(item, SEQUENCE_TYPES):
            continue
        leaves = [leaf for leaf in list_leaves(item) if not is_blank(leaf)]
        numbers = [leaf for leaf in leaves if isinstance(leaf, NumberText | Number)]
        if 0 < len(numbers) < len(leaves):
            raise ValueError(
                f"its {role} has an inner list that mixes text with the number {numbers[0]}, which may be an "
                'offset or a score. Store only the texts, such as ["one", "two"].'
            )


def try_extract_answers(value: Any) -> list[str] | None:
    """Return the non-blank answers in `value`, or None if it is unreadable."""
    try:
        return list(filter(None, extract_answers(value)))
    except ValueError:
        return None


def join_passages(value: Any) -> str:
    """Return the context: a string as it is, or the passages of `value` with a blank line between them."""
    if not isinstance(value, CONTAINER_TYPES):
        return convert_to_text(value, "context")
    leaves = [leaf for leaf in list_leaves(value) if not is_blank(leaf)]
    if leaves and not any(is_string(leaf) or isinstance(leaf, dict) for leaf in leaves):
        raise ValueError(f"its context {str(value)[:60]} has no passage text. Store a list of strings.")
    return "\n\n".join(filter(None, _extract_passages(value)))


def _extract_passages(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _extract_dict_passages(value)
    if not isinstance(value, (*SEQUENCE_TYPES, set)):
        return [convert_to_text(value, "context")]
    _check_inner_sequences(value, "context")
    passages = []
    for item in list_items(value):
        match item:
            case [str(title), [*sentences]]:  # HotpotQA
                passages.append(_format_passage(title, sentences))
            case _:
                passages += _extract_passages(item)
    return passages


def _extract_dict_passages(passage: dict[str, Any]) -> list[str]:
    text_key = next((key for key in PASSAGE_KEYS if key in passage), None)
    content_keys = [key for key in passage if key != "title" and not METADATA_KEY.fullmatch(str(key))]
    if text_key is None or content_keys != [text_key]:
        raise ValueError(
            f"its context has an object with the keys {list(passage)}, but a passage has 'text' and an "
            "optional 'title'. Store the context as one string, or as a list of strings."
        )
    title = passage.get("title")
    text = passage[text_key]
    if isinstance(title, SEQUENCE_TYPES):  # datasets stores a list of dicts as a dict of lists
        titles = list_items(title)
        texts = list_items(text)
        if len(titles) != len(texts):
            raise ValueError(f"its context has {len(titles)} titles for {len(texts)} passages.")
        return list(map(_format_passage, titles, texts, strict=True))
    if is_blank(title) and text_key != "sentences":
        return _extract_passages(text)
    return [_format_passage(title, text)]


def _format_passage(title: Any, sentences: Any) -> str:
    """Return the title and the joined sentences on separate lines, omitting whichever is blank."""
    sentence_texts = [convert_to_text(sentence, "context") for sentence in list_leaves(sentences)]
    text = " ".join(filter(None, sentence_texts))
    return "\n".join(filter(None, (convert_to_text(title, "context"), text)))
