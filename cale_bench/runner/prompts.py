"""Encodes a row's prompt, and truncates its context to fit the model's maximum sequence length."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cale_bench.engine.jobs import Tokens
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.tasks.base import GenerationTask, Row, Task
from cale_bench.tasks.cale.protocol import QuestionTask
from cale_bench.utils.errors import BenchError

CHARACTERS_PER_TOKEN = 6  # an overestimate for most text
# Appending characters can merge a text's last tokens. This exceeds the number of tokens that it can lose.
TOKEN_MERGE_MARGIN = 64


@dataclass(frozen=True)
class EncodedPrompt:
    row: Row  # with the context after truncation
    is_truncated: bool
    tokens: NDArray[np.int32]
    no_context_tokens: NDArray[np.int32]  # empty unless `include_no_context` was set
    max_new_tokens: int
    continuations: list[tuple[str, Tokens]]  # the text and the token ids of each choice

    @property
    def total_length(self) -> int:
        """The number of tokens in the prompt and its longest answer."""
        return len(self.tokens) + self.max_new_tokens

    @property
    def token_pair(self) -> tuple[Tokens, Tokens]:
        """The prompt's tokens with the context, and without it."""
        return tuple(self.tokens.tolist()), tuple(self.no_context_tokens.tolist())


def encode_prompt(
    task: Task, row: Row, tokenizer: Tokenizer, max_sequence_length: int, *, include_no_context: bool = False
) -> EncodedPrompt:
    """Encode `row`. Only the end of the context is truncated, never the instruction or the question.

    Raise BenchError if the prompt and its answer exceed `max_sequence_length` even without the context.
    """
    continuations = []
    if row.choices:
        continuations = tokenizer.encode_continuations(task.format_user_turn(row), row.choices)
    max_new_tokens = _get_max_new_tokens(task, row, tokenizer, continuations)
    max_prompt_length = max_sequence_length - max_new_tokens
    if task.max_prompt_tokens and not row.demos:
        max_prompt_length = min(max_prompt_length, task.max_prompt_tokens)

    def encode_with_context(context: str) -> Tokens:
        return tokenizer.encode(task.build_conversation(replace(row, context=context)))

    context, tokens = _truncate_context(row.context, max_prompt_length, encode_with_context)
    no_context_tokens = (
        tokenizer.encode(task.build_conversation_no_context(row)) if include_no_context else ()
    )
    if len(tokens) > max_prompt_length or len(no_context_tokens) + max_new_tokens > max_sequence_length:
        raise BenchError(
            f"row {row.id} does not fit the model's {max_sequence_length:,} tokens even without its context: "
            f"the prompt takes {max(len(tokens), len(no_context_tokens)):,} and the answer up to "
            f"{max_new_tokens:,}.\n{_format_length_hint(row)}"
        )
    is_truncated = context != row.context
    return EncodedPrompt(
        row=replace(row, context=context) if is_truncated else row,
        is_truncated=is_truncated,
        tokens=np.array(tokens, np.int32),
        no_context_tokens=np.array(no_context_tokens, np.int32),
        max_new_tokens=max_new_tokens,
        continuations=continuations,
    )


def _get_max_new_tokens(
    task: Task, row: Row, tokenizer: Tokenizer, continuations: list[tuple[str, Tokens]]
) -> int:
    if isinstance(task, QuestionTask) and task.length != "free":
        return tokenizer.count_answer_tokens(
            task.format_user_turn_no_context(row), row.answers[0], standalone=task.gold_tokens == "bare"
        )
    if isinstance(task, GenerationTask):
        return task.max_new_tokens
    return max(len(tokens) for _, tokens in continuations)


def _format_length_hint(row: Row) -> str:
    settings = []
    if row.demos:
        settings.append("dataset.shots")
    if not row.choices:
        settings.append("dataset.max_new_tokens")
    if not settings:
        return "Use a model that supports longer sequences."
    return f"Lower {' or '.join(settings)}, or use a model that supports longer sequences."


def _truncate_context(
    context: str, max_prompt_length: int, encode_with_context: Callable[[str], Tokens]
) -> tuple[str, Tokens]:
    """Return the longest prefix of `context` whose prompt fits, and that prompt's tokens.

    Text far beyond that prefix is never tokenized.
    """
    character_limit = max(1, CHARACTERS_PER_TOKEN * max_prompt_length)
    tokens = encode_with_context(context[:character_limit])
    while len(tokens) <= max_prompt_length + TOKEN_MERGE_MARGIN and character_limit < len(context):
        character_limit *= 2
        tokens = encode_with_context(context[:character_limit])
    if len(tokens) <= max_prompt_length:
        return context, tokens

    prefix_length = _find_max_prefix_length(
        context, character_limit, max_prompt_length, lambda text: len(encode_with_context(text))
    )
    tokens = encode_with_context(context[:prefix_length])
    # The search may miscount if a token spans several words.
    while len(tokens) > max_prompt_length and prefix_length > 1:
        prefix_length = max(1, prefix_length - (len(tokens) - max_prompt_length))
        tokens = encode_with_context(context[:prefix_length])
    return context[:prefix_length], tokens


def _find_max_prefix_length(
    context: str, character_limit: int, max_prompt_length: int, count_prompt_tokens: Callable[[str], int]
) -> int:
    """Return the length in characters, at least 1, of the longest prefix of `context` whose prompt fits.

    This is a binary search. A prefix of `character_limit` characters is known to be too long.
    """
    # The tokens of context[:stable_length] are the same in every remaining step, and are not encoded again.
    stable_length = stable_token_count = 0

    def count_tokens_up_to(end: int) -> int:
        nonlocal stable_length, stable_token_count
        if end >= character_limit:
            return max_prompt_length + 1
        token_count = stable_token_count + count_prompt_tokens(context[stable_length:end])
        if token_count <= max_prompt_length:
            # Every later step tries a longer prefix, which can change only the tokens of the last words.
            parts = context[stable_length:end].rsplit(maxsplit=3)
            if len(parts) > 3:
                stable_length += len(parts[0])
                stable_token_count = token_count - count_prompt_tokens(context[stable_length:end])
        return token_count

    if count_prompt_tokens(context[:1]) > max_prompt_length:
        return 1
    return max(1, bisect_right(range(1, len(context)), max_prompt_length, key=count_tokens_up_to))
